import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from aac_datasets.base.config import (
    Fraction,
    PositiveInt,
    apply_overrides,
    parse_assignments,
    read_toml,
)
from aac_datasets.base.errors import UsageError
from aac_datasets.captioner import Architecture, Search
from aac_datasets.captioner.trainer.recipe import DataConfig, OptimizerConfig, Recipe
from aac_datasets.features import MelConfig
from aac_datasets.speech.emotion.training import EmotionConfig
from aac_datasets.speech.transcription.config import (
    AugmentationConfig,
    ComponentConfig,
    TranscriptionConfig,
)
from aac_datasets.training import LoopSettings


@dataclass(frozen=True)
class Inner:
    size: PositiveInt = 1
    dropout: Fraction = 0.0
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outer:
    first: Inner = Inner()
    second: Inner = Inner()
    by: Literal["loss", "cider_d"] = "loss"
    name: str | None = None
    keep: bool = False


TOML_TEXT = 'by = "cider_d"\nname = "café"\n\n[first]\nsize = 3\nnames = ["a", "b"]\n'
EXPECTED = Outer(Inner(3, 0.0, ("a", "b")), by="cider_d", name="café")


def apply_assignments(*assignments):
    return apply_overrides(Outer(), parse_assignments(assignments), "--set")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_toml_accepts_any_encoding_and_newline(tmp_path, encoding, newline):
    path = tmp_path / "recipe.toml"
    path.write_bytes(
        TOML_TEXT.replace("\n", newline).replace("[first]", "[First]").encode(encoding)
    )
    assert apply_overrides(Outer(), read_toml(path), "recipe") == EXPECTED


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("name = \u201cx\u201d", "curly quotes"),
        (r'name = "C:\Users\me"', "single quotes"),
        ("rate = 0,5", "with a point"),
        ("keep = True", "lower case"),
        ("name = x", "strings in quotes"),
    ],
)
def test_read_toml_reports_line_and_fix(tmp_path, line, cause):
    path = tmp_path / "recipe.toml"
    path.write_text(f"# mine\n{line}\n", encoding="utf-8")
    with pytest.raises(UsageError, match=rf"recipe\.toml.*line 2.*{cause}"):
        read_toml(path)


def test_apply_overrides_converts_text_to_field_type():
    assert (
        apply_assignments("by=CIDEr_D", "name=café", "first.size=3", "first.names=a,b") == EXPECTED
    )
    assert apply_assignments("name=007", "keep=True") == Outer(name="007", keep=True)
    assert apply_assignments("first.names=[]", "name=none") == Outer()


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("size=3", "first.size or second.size"),
        ("kep=true", "Did you mean keep"),
        ("first.size=0", "1 or more"),
        ("first.size=1.5", "an integer"),
        ("first.dropout=nan", "a number"),
        ("first.dropout=2", "from 0 to 1"),
        ("keep=maybe", "true or false"),
        ("by=bleu", "loss, cider_d"),
        ("keep", "key=value"),
    ],
)
def test_apply_overrides_refuses_invalid_assignment(assignment, message):
    with pytest.raises(UsageError, match=message):
        apply_assignments(assignment)


@pytest.mark.parametrize(
    ("config_class", "arguments", "message"),
    [
        (Search, {"ban": "None"}, r"Search\.ban is 'None'\. Give one of: content, all, none"),
        (Search, {"ban": None}, "one of: content, all, none"),
        (Search, {"beam": 0}, r"Search\.beam is 0\. Give an integer from 1 to 64"),
        (Search, {"beam": True}, "an integer"),
        (Search, {"beam": "3"}, "an integer"),
        (Architecture, {"heads": 0}, "heads is 0.*from 1 to 256"),
        (Architecture, {"dropout": float("nan")}, "dropout is nan"),
        (MelConfig, {"n_fft": 1}, "n_fft is 1.*2 or more"),
        (LoopSettings, {"epochs": 0, "seed": 0}, "epochs is 0.*1 or more"),
        (LoopSettings, {"epochs": 1, "seed": 10**400}, "seed is 1000"),
        (LoopSettings, {"epochs": 1, "seed": 0, "higher_is_better": "no"}, "true or false"),
        (Recipe, {"search": {"beam": 2}}, "instance of Search"),
        (DataConfig, {"train": "a.csv"}, "a list"),
        (DataConfig, {"max_duration": -1}, "0 or more, or none"),
        (OptimizerConfig, {"learning_rate": float("inf")}, "learning_rate is inf"),
        (EmotionConfig, {"batch_size": 0}, "batch_size is 0"),
        (ComponentConfig, {"start": "scratch"}, "pretrained, random"),
        (AugmentationConfig, {"speeds": (1.0, 9.0)}, "each item is a number from 0.5 to 2"),
        (TranscriptionConfig, {"beam": 65}, "from 1 to 64"),
    ],
)
def test_config_refuses_invalid_value_on_construction(config_class, arguments, message):
    with pytest.raises(UsageError, match=message):
        config_class(**arguments)


def test_config_converts_numpy_scalars_lists_and_paths():
    assert json.dumps(asdict(Search(np.int64(2), 3.0))) == json.dumps(asdict(Search(2, 3)))
    assert DataConfig(train=[Path("a.csv")], max_duration=np.float32(0.5)) == DataConfig(
        ("a.csv",), max_duration=0.5
    )


def test_config_keeps_json_form_of_numbers():
    stored = json.dumps(asdict(MelConfig(f_min=0, f_max=8000.0)))
    assert stored.endswith('"f_min": 0, "f_max": 8000.0}')


def test_apply_overrides_returns_builtin_types():
    result = apply_assignments("first.size=1e3", "first.dropout=1", "name=x")
    assert repr((result.first, result.name)) == repr((Inner(1000, 1.0), "x"))
    assert type(result.name) is str


@pytest.mark.parametrize("text", ["a = " + "[" * 100_000, "a" + ".a" * 1500 + " = 1"], ids=len)
def test_read_toml_refuses_deep_nesting(tmp_path, text):
    path = tmp_path / "recipe.toml"
    path.write_text(text)
    with pytest.raises(UsageError, match="recipe"):
        apply_overrides(Outer(), read_toml(path), "recipe")
