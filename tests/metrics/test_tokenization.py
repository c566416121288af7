import json
from pathlib import Path

import pytest

from aac_datasets.metrics import TOKENIZATIONS, Scorer
from aac_datasets.metrics.tokenization import detect_unspaced_scripts, split_characters

GOLDEN = Path(__file__).parents[1] / "golden"


def test_evaluate_splits_chinese_into_characters(cli):
    arguments = "evaluate", GOLDEN / "zh_close.csv", "--references", GOLDEN / "zh_refs.csv"
    scores = json.loads(cli(*arguments, "--json").stdout)
    # pycocoevalcap 1.2 on the same captions, with a space after each character.
    assert scores["bleu_1"] == pytest.approx(0.907278, abs=1e-6)
    assert scores["rouge_l"] == pytest.approx(0.933134, abs=1e-6)
    assert scores["cider_d"] == pytest.approx(8.329302, abs=1e-6)
    assert scores["tokenization"] == "ptb, Chinese/Japanese split into characters"
    assert "split into characters" in cli(*arguments).stdout


@pytest.mark.parametrize("tokenization", ["ptb", "conette"])
@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("一只狗\uff0c在「院子」里叫。", "一 只 狗 在 院 子 里 叫"),
        ("一只 狗 在 叫", "一 只 狗 在 叫"),
        ("\uff13只狗在看TV节目\uff01", "3 只 狗 在 看 tv 节 目"),
        ("𠮷田さんのｷﾞﾀｰ、時々", "𠮷 田 さ ん の ギ タ ー 時 々"),
        ("สุนัขเห่า เสียงดัง", "สุ นั ข เ ห่ า เ สี ย ง ดั ง"),
        ("ໝາເຫົ່າ", "ໝ າ ເ ຫົ່ າ"),
        ("ឆ្កែកំពុងព្រុស។", "ឆ្កែ កំ ពុ ង ព្រុ ស"),
        ("ခွေးဟောင်နေသည်။", "ခွေး ဟော င် နေ သ ည်"),
    ],
)
def test_split_characters_keeps_marks_and_drops_punctuation(caption, expected, tokenization):
    scripts = detect_unspaced_scripts([caption])
    assert split_characters(caption, scripts, TOKENIZATIONS[tokenization]) == expected.split()


@pytest.mark.parametrize("tokenization", ["ptb", "conette"])
@pytest.mark.parametrize(
    "caption",
    [
        "ನಾಯಿ ಜೋರಾಗಿ 5ನೇ ಬೊಗಳುತ್ತಿದೆ",
        "බල්ලෙක් ශ්\u200dරී බුරනවා",
        "ឆ្កែ កំពុង ព្រុស",
        "ខ្មែរ",
        "ခွေး ဟောင် နေသည်",
        "କୁକୁର ଭୁକୁଛି",
        "നായ കുരയ്ക്കുന്നു",
        "سگ می\u200cدود",
        "개가 크게 짖는다",
    ],
)
def test_scorer_does_not_split_spaced_words(caption, tokenization):
    assert TOKENIZATIONS[tokenization](f"{caption}.") == caption.split()
    scores = Scorer([[caption]], "vocabulary", tokenization=tokenization).score([caption])
    assert scores.corpus["vocabulary"] == len(caption.split())
    assert scores.tokenization == tokenization


def test_scorer_does_not_split_a_name_in_english_captions():
    scores = Scorer([["A man says 你好 twice."]], "vocabulary").score(["a man says 你好"])
    assert (scores.corpus["vocabulary"], scores.tokenization) == (4, "ptb")


def test_scorer_keeps_pretokenized_words(caplog):
    scorer = Scorer([["一只 狗 在 大叫"]], "vocabulary", tokenization="none")
    assert scorer.corpus_scores(["一只 狗"]) == {"vocabulary": 2}
    assert not caplog.text


def test_scorer_warns_of_unsegmented_text_without_tokenization(caplog):
    Scorer([["一只狗在大叫"]], "vocabulary", tokenization="none")
    assert "Chinese/Japanese references contain no spaces" in caplog.text


def test_ptb_drops_emoji_sequences():
    assert TOKENIZATIONS["ptb"]("a 👩\u200d🚒\ufe0f shouts") == ["a", "shouts"]
