import json
from pathlib import Path
from unittest import mock

import pytest

from aac_datasets import Captioner, train
from aac_datasets.captioner import Vocabulary
from tests.support.caption_corpus import TINY_SETTINGS

SETTINGS = TINY_SETTINGS | {"epochs": 40, "learning_rate": 0.01, "max_tokens": 12, "average": 1}
SETTINGS |= {"width": 32, "dropout": 0, "projection_dropout": 0, "mixup_alpha": 0}
CHINESE = {"a low tone": "低沉的声音很低。", "a high tone": "高亢的声音很高。"}


def translate_captions(translations):
    for path in Path().glob("*.csv"):
        text = path.read_text(encoding="utf-8")
        for english, translation in translations.items():
            text = text.replace(english, translation)
        path.write_text(text, encoding="utf-8")


def test_train_learns_chinese_characters(train_options):
    translate_captions(CHINESE)
    scores = train("run", **train_options, settings=SETTINGS).scores["test.csv"]
    assert scores["tokenization"] == "ptb, Chinese/Japanese split into characters"
    assert (scores["bleu_4"], scores["vocabulary"]) == (pytest.approx(1), 8)
    captioner = Captioner.load("run")
    assert captioner.caption(["test-0.wav", "test-1.wav"]) == ["低沉的声音很低", "高亢的声音很高"]


def test_train_scales_default_limits_for_characters(train_options):
    translate_captions({"a low tone": "เสียงต่ำ" * 10, "a high tone": "เสียงสูง" * 10})
    settings = {key: value for key, value in TINY_SETTINGS.items() if key != "max_tokens"}
    train("run", **train_options, settings=settings | {"epochs": 1})
    run = json.loads(Path("run/run.json").read_text(encoding="utf-8"))
    assert run["facts"]["training_clips"] == 10
    assert run["settings"]["search"]["max_tokens"] == 123


def test_train_keeps_the_word_tokens_of_an_earlier_run(train_options):
    translate_captions(CHINESE)
    target = "aac_datasets.captioner.trainer.initialization.detect_unspaced_scripts"
    with mock.patch(target, return_value=()):
        train("run", **train_options, settings=TINY_SETTINGS)
    path = Path("run/vocabulary.json")
    vocabulary = json.loads(path.read_text(encoding="utf-8"))
    del vocabulary["character_scripts"]  # the first release did not write this key
    path.write_text(json.dumps(vocabulary))
    expected = Captioner.load("run").caption("test-0.wav")

    train("run", **train_options, settings=TINY_SETTINGS)
    assert json.loads(path.read_text(encoding="utf-8"))["tokens"][4:] == list(CHINESE.values())
    assert Captioner.load("run").caption("test-0.wav") == expected


def test_vocabulary_extends_an_english_model_with_characters():
    vocabulary = Vocabulary.from_captions(["A dog barks"]).extend(["犬が今日3回 TV show で鳴く"])
    restored = Vocabulary.from_json(vocabulary.to_json())
    assert restored.tokens[4:9] == ("a", "dog", "barks", "犬", "が")
    for caption in ("a dog barks", "犬が今日3回tv showで鳴く"):
        assert restored.decode(restored.encode(caption)) == caption
