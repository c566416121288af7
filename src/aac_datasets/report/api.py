"""Render the page of a dataset or a run as one HTML file that makes no network request."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from aac_datasets.base.environment import PathLike, expand_path, resolve_root
from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_path, write_atomically
from aac_datasets.base.version import __version__
from aac_datasets.report.audio_preview import EXCERPT_SECONDS, PageOptions
from aac_datasets.report.clip_list import Page
from aac_datasets.report.dataset_page import build_dataset_page
from aac_datasets.report.run_page import build_run_page, find_runs
from aac_datasets.report.systems import find_systems, is_directory
from aac_datasets.selection import Criteria, parse_spec
from aac_datasets.selection.availability import detect_layouts
from aac_datasets.selection.spec import Spec, Specs, format_spec
from aac_datasets.training.plots import render_svg

_GENERATOR_TAG = b'<meta name="generator" content="aac_datasets '


@dataclass(frozen=True)
class Report:
    """The output path and the clip counts of a page."""

    path: Path
    kind: str  # "dataset" or "run"
    clips: int  # in the dataset, or in the run's test sets
    listed: int = 0  # rows of the clip list; each count below is a subset of them
    with_audio: int = 0
    opened: int = 0
    unreadable: int = 0  # among the opened clips
    spectrograms: int = 0
    copied: int = 0  # with embedded audio
    unplayable: int = 0  # in a format that browsers do not support, and not embedded
    thumbnails: int = 0  # of images

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `report --json` prints."""
        return {
            "path": str(self.path),
            "kind": self.kind,
            "clips": self.clips,
            "listed": self.listed,
            "with_audio": self.with_audio,
            "opened": self.opened,
            "unreadable": self.unreadable,
            "spectrograms": self.spectrograms,
            "copied": self.copied,
            "unplayable": self.unplayable,
            "thumbnails": self.thumbnails,
        }


def write_report(
    subject: Spec | Sequence[PathLike],
    out: PathLike = "report.html",
    *,
    root: PathLike | None = None,
    exclude: Specs | None = (),
    min_duration: float | None = None,
    max_duration: float | None = None,
    max_clips: int = PageOptions.max_clips,
    spectrograms: int = PageOptions.spectrograms,
    embed_audio: bool = False,
    audio_minutes: float = PageOptions.audio_minutes,
    against: PathLike | None = None,
    best: bool = False,
) -> Report:
    """Write one HTML file that shows a dataset, a run or a sweep. Needs no network.

    Args:
        subject: A SPEC, a Dataset, a DataFrame, a run directory, a directory of runs, or a list of
            such directories.
        out: The `.html` file to write. Only an earlier report is overwritten.
        root: The data root. For a run, audio that has moved is looked up under it.
        exclude: SPECs or pairs files whose clips are left out of a dataset.
        min_duration: Lower limit on the duration of a dataset's clips, in seconds.
        max_duration: Upper limit, in seconds. Either limit leaves out clips of unknown duration.
        max_clips: Maximum number of rows in the clip list. A longer list is sampled.
        spectrograms: Maximum number of clips with a spectrogram.
        embed_audio: Embed an MP3 of each clip's first 30 s instead of linking to its file.
            Formats that browsers do not support are embedded in any case.
        audio_minutes: Maximum total duration of the embedded audio, in minutes.
        against: A run, a directory of seeds or a CSV, against which the runs are tested.
        best: Compare only the best configuration of each sweep, by validation score.
    """
    options = PageOptions(max_clips, spectrograms, embed_audio, audio_minutes)
    criteria = Criteria(exclude, min_duration, max_duration)
    path, root = expand_path(out), resolve_root(root)
    _check_html_path(path)
    subjects: Sequence[Any] = subject if isinstance(subject, list | tuple) else [subject]
    layouts = detect_layouts(root)
    selections = [parse_spec(format_spec(each), root, criteria, layouts) for each in subjects]
    directories = [each.path for each in selections if each.path and find_runs(each.path)]
    if len(selections) == 1 and not (directories or against or best):
        page = build_dataset_page(selections[0], options)
    elif not directories or len(directories) < len(selections):
        names = [each.name for each in selections if each.path not in directories]
        raise UsageError(
            f"There is no run in {', '.join(names) or 'an empty list'}. --against, --best and "
            "several subjects are for runs. Report one dataset at a time."
        )
    elif criteria != Criteria():
        raise UsageError(
            f"{selections[0].name} is a run, whose clips are fixed. Remove --exclude, "
            "--min-duration and --max-duration."
        )
    else:
        systems = find_systems(directories, against, best)
        if against is not None and is_directory(against):
            directories.append(expand_path(against))
        runs = {run.path.resolve(): run for each in directories for run in find_runs(each)}
        page = build_run_page(
            directories[0], list(runs.values()), root, options, systems, against is not None
        )
    html = _render_page(page, path)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(html.encode(errors="replace"))  # a path may not be valid UTF-8
    return Report(path, page.kind, page.clip_count, **page.clip_list.count_rows())


def _check_html_path(path: Path) -> None:
    """Raise UsageError unless `path` is an HTML file that is new, empty or an earlier report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The output path {path} has no HTML suffix. Name a .html file.")
    check_output_path(path, is_earlier_output=_is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(500)


def _render_page(page: Page, path: Path) -> str:
    templates = files("aac_datasets.report") / "templates"
    style, script = ((templates / name).read_text("utf-8") for name in ("page.css", "list.js"))
    template = _create_environment().get_template(f"{page.kind}.html")
    return template.render(
        **page.context,
        title=page.title,
        version=__version__,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        excerpt_seconds=EXCERPT_SECONDS,
        clip_count=page.clip_count,
        counts=page.clip_list.count_rows(),
        list_data=page.clip_list.serialize(path.resolve()),
    )


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("aac_datasets.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "render_svg": lambda figure: Markup(render_svg(figure)),
        "format_count": "{:,.0f}".format,
        "format_clips": lambda count: f"{count:,} clip{'s' * int(count != 1)}",
        "format_percent": _format_percent,
        "format_duration": _format_duration,
    }
    return environment


def _format_percent(count: int, total: int) -> str:
    """The result is 0% only if `count` is 0, and 100% only if it equals `total`."""
    percent = 100 * count / max(total, 1)
    if 0 < percent < 0.1:
        return "<0.1%"
    return f"{min(percent, 100 if count == total else 99.9):.1f}%".replace(".0%", "%")


def _format_duration(seconds: float) -> str:
    value, unit = seconds, "s"
    if seconds >= 120:
        value, unit = (seconds / 3600, "h") if seconds >= 7200 else (seconds / 60, "min")
    digits = 2 if value < 1 else 1 if value < 100 else 0
    return f"{value:,.{digits}f} {unit}"
