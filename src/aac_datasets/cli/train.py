"""`aac-datasets train`."""

import argparse
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from aac_datasets.cli.arguments import (
    CommandParser,
    add_boolean_flag,
    add_device_argument,
    add_set_argument,
    print_on_rank_zero,
)
from aac_datasets.cli.signals import handle_sigterm

if TYPE_CHECKING:
    from aac_datasets.recipes.systems import System

_SPEC_OPTION_HELP = {
    "train": "such as my.csv or clotho:dev",
    "val": "clips that select the best checkpoint (default: the recipe's, else a part of --train)",
    "test": "clips to score at the end (default: the recipe's, else those of --val)",
}


def add_system_arguments(
    parser: argparse.ArgumentParser, recipe: str, help_texts: Mapping[str, str]
) -> None:
    """As `add_arguments`, with another default `recipe`, and other `help_texts` by flag."""
    add_arguments(parser)
    parser.set_defaults(recipe=recipe)
    for flag, text in help_texts.items():
        cast(CommandParser, parser).actions_by_flag[flag].help = text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", required=True, metavar="RUN", help="the run directory to create or resume"
    )
    parser.add_argument(
        "--recipe",
        default="default",
        metavar="NAME|FILE",
        help="default (for a few hundred clips of your own), medium (for thousands), dcase2024, "
        "cnext-clotho, cnext-audiocaps, conette, conette-audiocaps, conette-both, conette-plus, "
        "retrieval, or a TOML file",
    )
    for role, help_text in _SPEC_OPTION_HELP.items():
        parser.add_argument(f"--{role}", nargs="+", action="extend", metavar="SPEC", help=help_text)
    parser.add_argument(
        "--encoder",
        metavar="NAME",
        help="as for embed, or several joined by + (default: the recipe's)",
    )
    parser.add_argument(
        "--weights", metavar="FILE", help="local encoder weights, instead of a download"
    )
    parser.add_argument("--cache", metavar="DIR", help="default: ROOT/embeddings/<encoder>")
    parser.add_argument("--init", metavar="RUN|NAME", help="tune this model instead of a new one")
    add_set_argument(parser, "change the recipe, as in: --set epochs=10 select_by=cider_d")
    parser.add_argument(
        "--seeds", nargs="+", type=int, metavar="N", help="a run for each, and their summary"
    )
    parser.add_argument(
        "--sweep",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE,VALUE",
        help="train every combination with every seed, and rank them by validation score, as in: "
        "--sweep learning_rate=1e-3,3e-3 'train=[a.csv],[a.csv,b.csv]'",
    )
    add_device_argument(parser)
    add_boolean_flag(
        parser, "--dry-run", "print every setting, or the runs of --sweep, and train nothing"
    )


@handle_sigterm()
def run(args: argparse.Namespace, extra_settings: dict[str, Any] | None = None) -> int:
    from aac_datasets.base.config import format_toml, parse_assignments
    from aac_datasets.recipes.api import convert_arguments_to_settings, train
    from aac_datasets.recipes.files import find_system, load_recipe
    from aac_datasets.recipes.settings import BaseRecipe
    from aac_datasets.recipes.sweep import (
        RECIPE_KEY,
        find_recipe_class,
        plan_sweep,
        train_seeds,
        train_sweep,
    )
    from aac_datasets.training.grid import parse_grid

    settings = parse_assignments(args.set) | convert_arguments_to_settings(
        args.train,
        args.val,
        args.test,
        encoder=args.encoder,
        weights=args.weights,
        cache=args.cache,
        init=args.init,
    )
    settings |= extra_settings or {}
    result: dict[str, Any]
    options = {"settings": settings, "root": args.root, "device": args.device}
    recipe_items = [item for item in args.sweep if item.partition("=")[0].strip() == RECIPE_KEY]
    recipe_class = find_recipe_class(
        args.recipe, parse_grid(BaseRecipe, recipe_items, [RECIPE_KEY])
    )
    grid = parse_grid(recipe_class, args.sweep, [RECIPE_KEY])
    if grid and args.dry_run:
        requests = plan_sweep(args.out, grid, args.recipe, args.seeds, settings)
        result = {str(request.directory): request.recipe.to_dict() for request in requests}
        text = "\n".join(result)
    elif grid:
        result = train_sweep(args.out, grid, args.recipe, seeds=args.seeds, **options)
        text = _format_sweep(result, args.out)
    elif args.dry_run:
        recipe = load_recipe(args.recipe, settings)
        result, text = recipe.to_dict(), format_toml(recipe)
    elif args.seeds:
        result = train_seeds(args.out, args.seeds, args.recipe, **options)
        text = _format_summary(result)
    else:
        result = train(args.out, args.recipe, **options).to_dict()
        text = _format_run(result, find_system(args.recipe))
    print_on_rank_zero(args, result, text)
    return 0


def _format_run(result: dict[str, Any], system: "System") -> str:
    outcome, directory = result["outcome"], result["folder"]
    epochs = ", ".join(map(str, sorted(outcome["best_epochs"])))
    selected = f"the mean of epochs {epochs}" if outcome["best_epochs"][1:] else f"epoch {epochs}"
    lines = [
        f"{directory}: {selected} of {outcome['epochs']}, by validation {outcome['select_by']}."
    ]
    lines += _format_parameters(result)
    if result["dropped"]:
        lines.append(f"{result['dropped']:,} training {system.noun}s were dropped as overlap.")
    for name, scores in result["scores"].items():
        size = f"{scores['clips']:,} {system.noun}s"
        lines += ["", f"{name}: {size} (list {scores['clip_list_hash'][:12]})"]
        lines += [f"  {caveat}" for caveat in scores["caveats"]]
        width = max(map(len, ["vocabulary", *scores["intervals"]]))
        for metric, (low, high) in scores["intervals"].items():
            lines.append(f"  {metric:{width}} {scores[metric]:.4f}  ({low:.4f} to {high:.4f})")
        if "vocabulary" in scores:
            lines.append(f"  vocabulary {scores['vocabulary']:,}")
    for name, path in result["predictions"].items():
        if name not in result["scores"]:
            lines += ["", f"{name} has no captions to score against. Its predictions are in {path}"]
    lines += ["", system.usage.format(run=shlex.quote(directory))]
    return "\n".join(lines)


def _format_parameters(result: dict[str, Any]) -> list[str]:
    from aac_datasets.training.parameters import format_parameter_counts

    counts = result["parameters"]
    return [f"Parameters: {format_parameter_counts(counts)}."] if counts else []


def _format_sweep(summary: dict[str, Any], output_directory: str) -> str:
    """List the groups with their validation scores. Only the best one's test scores are shown."""
    groups, metric = summary["groups"], summary["ranked_by"]
    heading = f"Ranked by the mean {metric} of their seeds." if metric else "Not ranked."
    lines = [f"{heading} {summary['note']}".strip()]
    width = max(len(group["name"]) for group in groups)
    for group in groups:
        cells = [group["name"].ljust(width)]
        if validation := group["validation"]:
            cells.append(f"{validation['mean']:.4f}")
            cells += [] if validation["sd"] is None else [f"sd {validation['sd']:.4f}"]
        counts = {"trained": group["runs"]} | {
            key: group[key] for key in ("diverged", "unfinished")
        }
        cells.append(", ".join(f"{len(runs)} {status}" for status, runs in counts.items() if runs))
        lines.append("  " + "  ".join(cells))
    if summary["best"]:
        best_directory = shlex.quote(str(Path(output_directory, summary["best"])))
        lines += ["", f"Best by validation: {best_directory}", _format_summary(groups[0])]
    lines += ["", f"Every group's scores are in {Path(output_directory, 'summary.json')}"]
    return "\n".join(lines)


def _format_summary(summary: dict[str, Any]) -> str:
    from aac_datasets.training.sweep import MIN_SEEDS_FOR_T_INTERVAL

    seed_count = len(summary["seeds"])
    intervals = "95% intervals" if seed_count >= MIN_SEEDS_FOR_T_INTERVAL else "ranges"
    lines = [f"Means of {seed_count} seeds, with their {intervals}."] if seed_count > 1 else []
    lines += _format_parameters(summary)
    for name, scores in summary["scores"].items():
        lines += ["", name, *(f"  {caveat}" for caveat in summary["caveats"][name])]
        width = max(map(len, ["vocabulary", *scores]))
        for metric, statistics in scores.items():
            interval = (
                "  ({low:.4f} to {high:.4f})".format_map(statistics) if seed_count > 1 else ""
            )
            lines.append(f"  {metric:{width}} {statistics['mean']:.4f}{interval}")
    return "\n".join(lines)
