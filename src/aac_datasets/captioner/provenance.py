"""What a run was trained and scored on, without its paths, clip names and captions."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from aac_datasets.base.errors import DataError
from aac_datasets.base.tables import read_user_sheet
from aac_datasets.captioner.model import PRIVATE_DATA, UNRECORDED_DATA
from aac_datasets.corpora import CORPORA
from aac_datasets.recipes.caveats import UNLISTED_SUFFIX
from aac_datasets.training.results import INHERITED_ROLE
from aac_datasets.training.run_directory import SCORES_FILE, RunFolder

_SPEC_PREFIX = re.compile(r"(?P<corpus>\w+)(?:@[\w.]+)?:(?P<subset>[\w-]+)")


class PublicResult(NamedTuple):
    """The scores of one test set. `intervals` has the confidence interval of some metrics."""

    name: str
    clip_count: int | None
    scores: dict[str, float]
    intervals: dict[str, list[float]]
    caveats: list[str]


class Provenance(NamedTuple):
    """The publishable facts about a run's data.

    Attributes:
        trained_on: Subsets such as `clotho:dev`, a corpus whose subsets are unknown,
            `PRIVATE_DATA` or `UNRECORDED_DATA`. Includes the data of `--init` models.
        results: An entry per test set.
    """

    trained_on: list[str]
    results: list[PublicResult]


def read_provenance(run: RunFolder) -> Provenance:
    """Read the clip lists and the scores of `run`. Reads no audio."""
    sets = {role: _read_corpora_by_set(run, role) for role in (INHERITED_ROLE, "train")}
    trained_on = [
        source
        for corpora_by_set in sets.values()
        for name, corpora in corpora_by_set.items()
        for corpus in corpora
        for source in _iter_sources(name, corpus)
    ]
    if not sets["train"]:
        trained_on.append(UNRECORDED_DATA)
    sets |= {role: _read_corpora_by_set(run, role) for role in ("val", "test")}
    labels: dict[str, str] = {}
    for role, corpora_by_set in sets.items():
        for number, (name, corpora) in enumerate(corpora_by_set.items(), 1):
            labels.setdefault(name, _get_public_name(name, corpora, f"{role} set {number}"))
    results = []
    for number, (name, entry) in enumerate(run.scores().items(), 1):
        # The caveats of "NAME (task)" say NAME, whose clip list a later --test may have replaced.
        for set_name in (name, name.rpartition(" (")[0] or name):
            labels.setdefault(set_name, f"unlisted test set {number}")
        try:
            results.append(_build_result(labels[name], entry, labels))
        except (AttributeError, TypeError, ValueError) as error:
            raise DataError(f"{run.path / SCORES_FILE} is damaged ({error}). Restore it.") from None
    return Provenance(list(dict.fromkeys(trained_on)), results)


def _read_corpora_by_set(run: RunFolder, role: str) -> dict[str, dict[str, None]]:
    """Return the corpora of each set's clips, in order. A placeholder's corpus is empty."""
    corpora: dict[str, dict[str, None]] = defaultdict(dict)
    if (path := run.path / "clips" / f"{role}.csv").is_file():
        columns = read_user_sheet(path, {"set", "key"}.issubset, "`set` and `key`").columns
        for name, key in zip(columns["set"], columns["key"], strict=True):
            corpora[name][key.partition("/")[0]] = None
    return corpora


def _iter_sources(set_name: str, corpus: str) -> Iterator[str]:
    """Yield the entries of `trained_on` for the clips of `corpus` in the set `set_name`."""
    if not corpus:  # a placeholder, whose name is already such an entry
        yield set_name.removesuffix(UNLISTED_SUFFIX)
    elif corpus not in CORPORA:
        yield PRIVATE_DATA
    elif subsets := _list_subsets(set_name, corpus):
        yield from (f"{corpus}:{subset}" for subset in subsets)
    else:
        yield corpus


def _list_subsets(set_name: str, corpus: str) -> list[str]:
    """Return the published subsets of `corpus` in `set_name`, or none if any part is unknown."""
    subsets = []
    for part in set_name.split("+"):  # the name of concatenated Datasets
        match = _SPEC_PREFIX.match(part)
        if not match or match["corpus"] != corpus or corpus not in CORPORA:
            return []
        manifest, name = CORPORA[corpus].manifest, match["subset"]
        if name in manifest["subsets"]:
            subsets.append(name)
        elif selection := manifest.get("selections", {}).get(name):
            subsets += selection["subsets"]
        else:
            return []
    return subsets


def _get_public_name(set_name: str, corpora: Collection[str], description: str) -> str:
    corpus, *other_corpora = corpora
    if not corpus:
        return set_name
    if other_corpora or corpus not in CORPORA:
        return f"private {description}"
    if _SPEC_PREFIX.fullmatch(set_name) and _list_subsets(set_name, corpus):
        return set_name
    return f"a selection of {', '.join(_iter_sources(set_name, corpus))} ({description})"


def _build_result(name: str, entry: Mapping[str, Any], labels: Mapping[str, str]) -> PublicResult:
    """Keep the numbers of a scores.json `entry`, and its caveats with `labels` for set names."""
    alternatives = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    set_name_pattern = re.compile(rf"(?<![^\s(])(?:{alternatives})(?![^\s,.:)])")
    scores = {metric: value for metric, value in entry.items() if isinstance(value, float)}
    intervals = {
        metric: [float(low), float(high)]
        for metric, (low, high) in entry.get("intervals", {}).items()
    }
    caveats = [set_name_pattern.sub(lambda m: labels[m[0]], c) for c in entry.get("caveats", ())]
    clip_count = int(entry["clips"]) if "clips" in entry else None
    return PublicResult(name, clip_count, scores, intervals, caveats)
