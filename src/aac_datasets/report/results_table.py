"""The table that a paper prints, as text, CSV, Markdown and LaTeX."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_path, write_atomically
from aac_datasets.base.tables import align_columns, write_csv
from aac_datasets.metrics.bootstrap import CONFIDENCE, Difference
from aac_datasets.metrics.ranking import RANKING_METRICS
from aac_datasets.metrics.registry import METRICS, VOCABULARY
from aac_datasets.report.score_tables import get_metric_label
from aac_datasets.training.run_groups import MINIMIZED_METRICS

SIGNIFICANCE_LEVEL = 0.05
_SUFFIXES = (".csv", ".md", ".tex")
# Stored as fractions, and printed times 100.
_PERCENT_METRICS = frozenset([*METRICS, *RANKING_METRICS, "aupr"]) - {VOCABULARY}
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$!#]")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # After the `\\` that ends a row, a bracket or a star would be read as its argument.
    | {"[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "†": r"$\dagger$"}
)


@dataclass(frozen=True)
class SystemScores:
    """One row of a `ResultsTable`. Scores are on the scale of scores.json.

    Attributes:
        name: The row's label.
        paths: The run of each seed, or the one file of predictions.
        values: The score of each seed, by metric.
        parameter_count: Number of parameters, frozen encoder included. None if it is unknown.
        caveats: Sentences that qualify the scores.
        differences: This system's mean minus the baseline's, by metric, with unadjusted p-values.
        adjusted_p_values: Those p-values after Holm's correction for the number of systems.
        intervals: Bootstrap intervals over the clips, by metric, if the table shows them.
    """

    name: str
    paths: Sequence[str]
    values: Mapping[str, Sequence[float]]
    parameter_count: int | None = None
    caveats: Sequence[str] = ()
    differences: Mapping[str, Difference] = field(default_factory=dict)
    adjusted_p_values: Mapping[str, float] = field(default_factory=dict)
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def seed_count(self) -> int:
        """The number of seeds. A file of predictions counts as one."""
        return len(self.paths)

    @property
    def means(self) -> dict[str, float]:
        """The mean over the seeds, by metric."""
        return {metric: statistics.fmean(values) for metric, values in self.values.items()}

    @property
    def deviations(self) -> dict[str, float]:
        """The sample standard deviation over the seeds, by metric. Empty for one seed."""
        return {name: statistics.stdev(v) for name, v in self.values.items() if len(v) > 1}

    def to_dict(self) -> dict[str, Any]:
        """Return this system's item of `evaluate --json`."""
        scores = {
            metric: {"mean": mean, "sd": self.deviations.get(metric), "values": self.values[metric]}
            for metric, mean in self.means.items()
        }
        paired = {
            metric: difference.to_dict() | {"adjusted_p_value": self.adjusted_p_values[metric]}
            for metric, difference in self.differences.items()
        }
        return {
            "name": self.name,
            "paths": list(self.paths),
            "seeds": self.seed_count,
            "parameters": self.parameter_count,
            "scores": scores,
            "paired": paired,
            "caveats": list(self.caveats),
        }


@dataclass(frozen=True)
class Cell:
    """A cell of a printed table, as unescaped text."""

    text: str
    is_bold: bool = False
    superscript: str = ""


@dataclass(frozen=True)
class ResultsTable:
    """The scores of several systems on one test set.

    Attributes:
        test_name: The test set.
        systems: The rows. The baseline is the first, if there is one.
        has_baseline: Whether the other systems were tested against the first.
        clips: The number of clips.
        clip_list_hash: SHA-256 of the sorted clip names, if it is known.
        tokenization: Description of the tokenization, if there is one.
        notes: Sentences about the table as a whole, such as the systems that it omits.
        noun: The word for one item of the test set.
    """

    test_name: str
    systems: Sequence[SystemScores]
    has_baseline: bool
    clips: int
    clip_list_hash: str | None = None
    tokenization: str | None = None
    notes: Sequence[str] = ()
    noun: str = "clip"

    @property
    def metrics(self) -> list[str]:
        """The metrics, in column order."""
        return list(self.systems[0].values)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `evaluate --json` prints."""
        return {
            "test": self.test_name,
            "clips": self.clips,
            "clip_list_hash": self.clip_list_hash,
            "tokenization": self.tokenization,
            "baseline": self.systems[0].name if self.has_baseline else None,
            "systems": [system.to_dict() for system in self.systems],
            "notes": list(self.notes),
        }

    def write(self, path: PathLike, force: bool = False) -> Path:
        """Write the table to `path`: `.csv`, `.md` or `.tex`. `force` replaces an existing file."""
        path = check_table_path(path, force)
        if (suffix := path.suffix.lower()) == ".csv":
            rows = [self._build_csv_row(system) for system in self.systems]
            write_csv(path, list(rows[0]), (row.values() for row in rows))
            return path
        text = self.to_latex() if suffix == ".tex" else self.to_markdown()
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(text.encode(errors="replace"))
        return path

    def to_markdown(self) -> str:
        """Return a GitHub-flavored table, followed by its notes."""
        header, *rows = self._render_cells(_escape_markdown, "**{}**", "<sup>{}</sup>")
        rule = [":--", *["--:"] * (len(header) - 1)]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        notes = [_escape_markdown(self.caption)]
        notes += [f"<sup>{n}</sup> {_escape_markdown(text)}" for n, text in self.footnotes.items()]
        return "\n\n".join(["\n".join(lines), *notes]) + "\n"

    def to_latex(self) -> str:
        """Return a `table` environment, which needs the `booktabs` package."""
        cells = self._render_cells(_escape_latex, r"\textbf{{{}}}", r"\textsuperscript{{{}}}")
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        lines = [
            r"% Needs \usepackage{booktabs}",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_escape_latex(self.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            *(
                rf"\par{{\footnotesize\textsuperscript{{{number}}}{_escape_latex(text)}}}"
                for number, text in self.footnotes.items()
            ),
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def __str__(self) -> str:
        blocks = [align_columns(self._render_cells(str, "{}", " ({})"))]
        if len(differences := self.build_difference_rows()) > 1:
            blocks.append(align_columns(differences))
        notes = [f"({number}) {text}" for number, text in self.footnotes.items()]
        blocks.append([self._describe(has_bold=False), *notes])
        return "\n\n".join(map("\n".join, blocks))

    @property
    def caption(self) -> str:
        """The sentences that say what the table shows."""
        return self._describe(has_bold=len(self.systems) > 1)

    @property
    def footnotes(self) -> dict[int, str]:
        """The caveats that apply to only some systems, by their number in the table."""
        caveats = dict.fromkeys(caveat for system in self.systems for caveat in system.caveats)
        return dict(enumerate((text for text in caveats if not self._is_shared(text)), 1))

    def build_cells(self) -> list[list[Cell]]:
        """Return the header and a row per system."""
        has_parameters = any(system.parameter_count for system in self.systems)
        header = ["System", "Seeds", *["Parameters"] * has_parameters]
        rows = [list(map(Cell, [*header, *map(get_metric_label, self.metrics)]))]
        for system in self.systems:
            numbers = [str(n) for n, text in self.footnotes.items() if text in system.caveats]
            row = [Cell(system.name, superscript=",".join(numbers)), Cell(str(system.seed_count))]
            row += [Cell(_format_parameter_count(system.parameter_count))] * has_parameters
            rows.append(row + [self._build_score_cell(system, name) for name in self.metrics])
        return rows

    def build_difference_rows(self) -> list[list[str]]:
        """Return a header, and a row for each system and metric that was tested."""
        p_label = "p (Holm)" if len(self.systems) > 2 else "p"
        rows = [["System", "Metric", "Difference", f"{CONFIDENCE:.0%} interval", p_label]]
        for system in self.systems:
            for metric, paired in system.differences.items():
                interval = " to ".join(_format_score(metric, bound) for bound in paired.interval)
                difference = _format_score(metric, paired.difference, sign="+")
                p_value = f"{system.adjusted_p_values[metric]:.2g}"
                rows.append([system.name, get_metric_label(metric), difference, interval, p_value])
        return rows

    def _build_score_cell(self, system: SystemScores, metric: str) -> Cell:
        select_best = min if metric in MINIMIZED_METRICS else max
        best = select_best(other.means[metric] for other in self.systems)
        text = _format_score(metric, system.means[metric])
        is_ranked = len(self.systems) > 1 and metric != VOCABULARY
        is_bold = is_ranked and text == _format_score(metric, best)
        if metric in system.deviations:
            text += f" ± {_format_score(metric, system.deviations[metric])}"
        if metric in system.intervals:
            text += f" ({' to '.join(_format_score(metric, x) for x in system.intervals[metric])})"
        is_significant = system.adjusted_p_values.get(metric, 1) < SIGNIFICANCE_LEVEL
        return Cell(text, is_bold, "†" * is_significant)

    def _render_cells(
        self, escape: Callable[[str], str], bold_template: str, superscript_template: str
    ) -> list[list[str]]:
        def render_cell(cell: Cell) -> str:
            text = bold_template.format(escape(cell.text)) if cell.is_bold else escape(cell.text)
            return text + (
                cell.superscript and superscript_template.format(escape(cell.superscript))
            )

        return [list(map(render_cell, row)) for row in self.build_cells()]

    def _build_csv_row(self, system: SystemScores) -> dict[str, object]:
        row: dict[str, object] = {"system": system.name, "seeds": system.seed_count}
        row["parameters"] = system.parameter_count or ""
        for metric, mean in system.means.items():
            scale, deviation = _get_scale(metric), system.deviations.get(metric)
            row[metric] = round(scale * mean, 4)
            row[f"{metric}_sd"] = "" if deviation is None else round(scale * deviation, 4)
            for name, bound in zip(("low", "high"), system.intervals.get(metric, ()), strict=False):
                row[f"{metric}_{name}"] = round(scale * bound, 4)
            if metric in self.systems[-1].differences:
                row[f"{metric}_p"] = system.adjusted_p_values.get(metric, "")
        notes = " ".join([*system.caveats, *self.notes])
        return row | {"test": self.test_name, "clips": self.clips, "notes": notes}

    def _is_shared(self, caveat: str) -> bool:
        return all(caveat in system.caveats for system in self.systems)

    def _describe(self, has_bold: bool) -> str:
        is_scaled = not _PERCENT_METRICS.isdisjoint(self.metrics)
        size = f"{self.clips:,} {self.noun}s"
        sentences = [f"Scores{' in percent' * is_scaled} on {self.test_name} ({size})."]
        if any(system.seed_count > 1 for system in self.systems):
            sentences.append("Mean ± standard deviation over seeds.")
        if any(system.intervals for system in self.systems):
            sentences.append(f"In parentheses, the {CONFIDENCE:.0%} bootstrap interval.")
        if any(system.parameter_count for system in self.systems):
            sentences.append("Parameters include the frozen encoder's.")
        if has_bold:
            sentences.append("The best mean is in bold.")
        if self.has_baseline and len(self.systems) > 1:
            sentences += self._describe_test()
        shared_caveats = filter(self._is_shared, self.systems[0].caveats)
        return " ".join([*sentences, *shared_caveats, *self.notes])

    def _describe_test(self) -> Iterable[str]:
        single_seed_names = [system.name for system in self.systems if system.seed_count == 1]
        has_seeds = len(single_seed_names) < len(self.systems)
        correction = f", Holm-corrected for {len(self.systems) - 1} systems"
        yield (
            f"† Differs from {self.systems[0].name} at p < {SIGNIFICANCE_LEVEL} (two-sided test "
            f"over clips{' and seeds' * has_seeds}{correction * (len(self.systems) > 2)})."
        )
        if single_seed_names:
            yield f"The variation between seeds is not counted for {', '.join(single_seed_names)}."
        tested = {VOCABULARY, *self.systems[-1].differences}
        if untested := [get_metric_label(name) for name in self.metrics if name not in tested]:
            yield f"Not tested: {', '.join(untested)}."


def check_table_path(path: PathLike, force: bool, inputs: Iterable[Path] = ()) -> Path:
    """Return the expanded `path`, or raise UsageError if `ResultsTable.write` must not write it."""
    if expand_path(path).suffix.lower() not in _SUFFIXES:
        raise UsageError(f"The table {path} must end in one of: {', '.join(_SUFFIXES)}.")
    return check_output_path(path, force, inputs=inputs)


def _get_scale(metric: str) -> int:
    return 100 if metric in _PERCENT_METRICS else 1


def _format_score(metric: str, value: float, sign: str = "") -> str:
    digits = (
        1
        if metric in _PERCENT_METRICS
        else {VOCABULARY: 0, "wer": 1, "recordings_wer": 1}.get(metric, 3)
    )
    return f"{_get_scale(metric) * value:{sign}z.{digits}f}"


def _format_parameter_count(count: int | None) -> str:
    if not count:
        return "-"
    units = [
        (scale, unit) for scale, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if count >= scale
    ]
    return f"{count / units[0][0]:.1f}{units[0][1]}" if units else str(count)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    # The empty group prevents the ligature that would print "--init" with a dash.
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX_ESCAPES))
