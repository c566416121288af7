import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aac_datasets.base.errors import UsageError
from aac_datasets.captioner import Vocabulary, words
from aac_datasets.captioner.vocabulary import SPECIAL_TOKENS
from aac_datasets.metrics.tokenization import STOP_WORDS


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A dog's bark, then... R&B-music!", "a dog 's bark then r & b music"),
        ("It isn\u2019t the dogs` <unk>'fault'", "it is n't the dogs ' ' fault '"),
        ("cannot gonna dont wouldn't've", "can not gon na do nt would n't 've"),
        ("id wed its well were shell ill", "i d we d its well were shell ill"),
        ("5kg 50% $3 20° 1990s 4pm o'clock", "5 kg 50 % $ 3 20 ° 1990s 4 pm o'clock"),
        ("rain\u2014then\u00a0hail <PAD>", "rain \u2014 then hail < pad >"),
        ("cafe\u0301 CAFÉ", "café café"),
        (" ?! ", ""),
    ],
)
def test_words_follows_spacy_rules(caption, expected):
    assert words(caption) == expected.split()


def test_vocabulary_of_clotho_has_published_size(shared):
    with (shared / "data/clotho/v2.1/clotho_captions_development.csv").open(newline="") as file:
        captions = [text for row in list(csv.reader(file))[1:] for text in row[1:]]
    vocabulary = Vocabulary.from_captions(captions)
    assert len(vocabulary) == 4369
    assert vocabulary.tokens[4:8] == ("a", "muddled", "noise", "of")


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from([*"<>'s5 _-$é", "pad", "<bos", "<eos>", "_x>", "UNK", "n't"])))
def test_encode_never_returns_special_token(parts):
    caption = "".join(parts)
    vocabulary = Vocabulary.from_captions([caption], ["x"])
    ids = vocabulary.encode(caption)
    assert all(len(SPECIAL_TOKENS) <= token_id < vocabulary.start("x") for token_id in ids)
    assert vocabulary.tasks == ("x",)


def test_vocabulary_extend_preserves_ids():
    old = Vocabulary.from_captions(["The dog barks", "the cat"], ["clotho", "macs"])
    assert old.tokens[4:] == ("the", "dog", "barks", "cat", "<bos_clotho>", "<bos_macs>")
    assert (old.encode("the cow"), old.start(), old.start("macs")) == ([4, 3], 1, 9)
    new = old.extend(["a cow and the dog"], ["macs", "farm"])
    assert new.tokens == (*old.tokens, "a", "cow", "and", "<bos_farm>")
    new = Vocabulary.from_json(json.loads(json.dumps(new.to_json())))
    assert (new.tasks, new.repeatable) == (("clotho", "macs", "farm"), (4, 10, 12))
    assert len(STOP_WORDS) == 179


def test_decode_normalizes_spaces_and_omits_special_tokens():
    vocabulary = Vocabulary(
        [*SPECIAL_TOKENS, "dog", "'s", ",", "high", "-", "pitch", "<bos_clotho>"]
    )
    assert vocabulary.decode([10, 0, 4, 3, 5, 1, 6, 7, 8, 10, 9, 2]) == "dog's, high-pitch"


@pytest.mark.parametrize(("tasks", "message"), [([], "without tasks"), (["a"], "Choose from: a")])
def test_vocabulary_start_rejects_unknown_task(tasks, message):
    with pytest.raises(UsageError, match=message):
        Vocabulary.from_captions(["rain"], tasks).start("b")
