import csv
import random
import re
import subprocess
from pathlib import Path

import pytest

from aac_datasets.metrics import TOKENIZATIONS, normalize_caption
from aac_datasets.metrics.java import find_toolkit_file
from aac_datasets.metrics.ptb import tokenize_ptb
from aac_datasets.selection import parse_spec, read_selection

CASES = (Path(__file__).parents[1] / "golden" / "ptb_cases.tsv").read_text("utf-8").splitlines()
DROPPED = set("'' ' `` ` . ? ! , : - -- ... ; -LRB- -RRB- -LCB- -RCB-".split())
WORDS = (
    "a A I b x n t s d o O l y e g U S T V dog Dog DOGS man it is do ca no No fig etc Mr Ms st ft "
    "Inc pty Ltd wash Miss The It cannot gonna Wanna em til tis cause re ll ve m ol somethin "
    "com www wav http:// a@b anti AT&T 1 5 12 90 90s 123 4567 2024 café É e\u0301 日本 \u0663"
).split()
SYMBOLS = [
    *".,;:!?-'\"()/&" * 3,
    *"[]{}%#$+*_=<>@\\|~^`\u2019\u2018“”…—\u2013°½£€²\t\xad\u200b",
    *("n't", "'s", "\u2019s", "n\u2019t", "...", "--", "&amp;", "&quot;", ". ", ", ", "  ", " 😀"),
]


def run_corenlp(java, captions):
    """Tokenize as the toolkit does, with separator lines because CoreNLP looks ahead."""
    jar = find_toolkit_file("This test", "tokenizer/stanford-corenlp-3.4.1.jar")
    command = [java, "-Dfile.encoding=UTF-8", "-cp", jar, "edu.stanford.nlp.process.PTBTokenizer"]
    lines = subprocess.run(
        [*command, "-preserveLines", "-lowerCase"],
        input="".join(f"{caption}\nx\n" for caption in captions).encode(),
        capture_output=True,
        check=True,
    ).stdout.decode()
    token_lists = (
        [t for t in line.split(" ") if t not in DROPPED] for line in lines.split("\n")[:-1:2]
    )
    return [" ".join(tokens).split() for tokens in token_lists]


def assert_equals_corenlp(java, captions):
    expected = zip(captions, run_corenlp(java, captions), strict=True)
    assert [(text, tokens) for text, tokens in expected if tokenize_ptb(text) != tokens] == []


def generate_texts(seed, count):
    generator = random.Random(seed)

    def make_fragment():
        return generator.choice(generator.choice([WORDS, SYMBOLS])) + " " * (
            generator.random() < 0.3
        )

    return ["".join(make_fragment() for _ in range(generator.randint(1, 10))) for _ in range(count)]


@pytest.mark.parametrize("case", CASES[1:])
def test_tokenize_ptb_equals_golden_cases(case):
    caption, expected = case.split("\t")
    assert " ".join(tokenize_ptb(caption)) == expected


def test_tokenize_ptb_equals_corenlp_on_corpus_captions(java, shared):
    captions = set()
    for pattern in ("audiocaps/*/*.csv", "clotho/*/clotho_captions_*.csv"):
        for path in (shared / "data").glob(pattern):
            for row in csv.DictReader(path.read_text("utf-8", "replace").splitlines()):
                captions |= {text for name, text in row.items() if "caption" in name and text}
    assert len(captions) > 85_000
    assert_equals_corenlp(java, sorted(captions))


def test_tokenize_ptb_equals_corenlp_on_generated_text(java):
    generator = random.Random(1)
    letters = "aAnNtsdoOlxy15  ..''--,/&$#@<>():;=_^*!?\"`\\+"
    random_strings = [
        "".join(generator.choices(letters, k=generator.randint(1, 9))) for _ in range(8000)
    ]
    assert_equals_corenlp(java, generate_texts(seed=0, count=15_000) + random_strings)


def test_tokenizations_handle_arbitrary_unicode():
    generator = random.Random(2)
    planes = [range(0x80), range(0x80), range(0x3100), range(0x110000)]
    for _ in range(2000):
        text = "".join(
            chr(generator.choice(generator.choice(planes))) for _ in range(generator.randrange(20))
        )
        for tokenize in TOKENIZATIONS.values():
            assert " ".join(tokenize(text)).split() == tokenize(text)
        remaining = iter("".join(tokenize_ptb(text)))
        assert all(letter.lower() in remaining for letter in re.findall("[A-Za-z0-9]", text))


def test_tokenize_ptb_treats_line_break_as_space():
    for text in generate_texts(seed=3, count=1000):
        assert tokenize_ptb(text.replace(" ", "\n")) == tokenize_ptb(text)


def test_tokenize_ptb_returns_new_list():
    tokenize_ptb("barks.").append("twice")
    assert tokenize_ptb("barks.") == ["barks"]


def test_normalize_caption_removes_punctuation_and_special_tokens():
    text = "<bos>A high-pitched (R&B) tune\u2019s `end`…<unk> and/or\tSTOP!"
    assert normalize_caption(text) == "a high pitched r & b tune's 'end' and or stop"


def test_conette_splits_hyphens_and_keeps_clitics():
    tokens = TOKENIZATIONS["conette"]("A woman's high-pitched voice doesn't stop (twice).")
    assert " ".join(tokens) == "a woman's high pitched voice does n't stop twice"


def test_conette_alters_published_fraction_of_audiocaps(real_root):
    table = read_selection(parse_spec("audiocaps:test", real_root))
    captions = [text for texts in table.values("captions") for text in texts]
    altered = sum(TOKENIZATIONS["conette"](text) != tokenize_ptb(text) for text in captions)
    # The published count is 71, among the 4,560 references whose audio its authors had.
    assert len(captions) == 4875
    assert 71 <= altered <= 85
