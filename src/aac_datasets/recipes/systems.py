"""The registry of the systems that train from recipes. A system is imported on first use."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from aac_datasets.recipes.runs import PreparedRuns

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class System(NamedTuple):
    """A `package` with a directory `recipes`, and the class `class_name` in its module `runs`.

    `usage` is the last line that `train` prints, with `{run}` for the run's directory. `noun`
    is its word for one row of a set.
    """

    package: str
    class_name: str
    usage: str = "Caption with it: aac-datasets caption --model {run} FILE"
    noun: str = "clip"

    @property
    def recipe_directory(self) -> Path:
        return _PACKAGE_DIRECTORY.joinpath(*self.package.split("."), "recipes")

    @property
    def recipe_names(self) -> tuple[str, ...]:
        return tuple(sorted(path.stem for path in self.recipe_directory.glob("*.toml")))

    def load_runs_class(self) -> "type[PreparedRuns[Any, Any]]":
        """Import and return the system's subclass of `PreparedRuns`."""
        module = import_module(f"aac_datasets.{self.package}.runs")
        runs_class: type[PreparedRuns[Any, Any]] = getattr(module, self.class_name)
        return runs_class


SYSTEMS = {  # by the kind of run
    "captioner": System("captioner.trainer", "CaptionerRuns"),
    "retrieval": System(
        "retrieval",
        "RetrievalRuns",
        "Search with it: aac-datasets search --model {run} DIRECTORY --query TEXT",
    ),
    "keywords": System(
        "vision.keywords",
        "KeywordRuns",
        "Use it: aac-datasets vision keywords predict --model {run} IMAGES",
        "image",
    ),
    "lip_to_speech": System(
        "vision.lip_to_speech",
        "LipToSpeechRuns",
        "Use it: aac-datasets vision lip-to-speech synthesize --model {run} VIDEO --out speech.wav",
    ),
}


def list_recipe_names() -> list[str]:
    """Return the names of the packaged recipes of all systems."""
    return sorted(name for system in SYSTEMS.values() for name in system.recipe_names)
