"""`aac-datasets vision keywords predict`, `evaluate` and `train` as Python calls."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from aac_datasets.backends.device import resolve_device
from aac_datasets.base.environment import PathLike, check_extra_installed, resolve_root
from aac_datasets.base.errors import AudioError, DataError, UsageError, validate_choice
from aac_datasets.cache import SkippedClip, ensure_embedded
from aac_datasets.cache.frames import iter_clip_frames
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.media import IMAGES
from aac_datasets.metrics.bootstrap import DEFAULT_RESAMPLES, validate_resampling
from aac_datasets.overlap.leakage import ClipList
from aac_datasets.recipes import api as recipes
from aac_datasets.recipes.caveats import find_run_overlap
from aac_datasets.recipes.encoder import find_float32_cache
from aac_datasets.recipes.runs import TrainResult
from aac_datasets.selection import Selection, parse_spec, read_selection
from aac_datasets.selection.availability import select_audio_clips
from aac_datasets.selection.spec import Spec, Specs, format_spec, format_specs, select_media
from aac_datasets.training import RunFolder
from aac_datasets.vision.keywords.labels import KEYWORDS, Keywords, read_keywords
from aac_datasets.vision.keywords.scorers import (
    PROMPTS,
    RUN_KIND,
    Scorer,
    load_tagger_scorer,
    load_zero_shot_scorers,
    open_run,
    resolve_prompt,
    score_features,
)
from aac_datasets.vision.keywords.scores import UNITS, KeywordScores, Labels

log = logging.getLogger(__name__)

PREDICTION_COLUMNS = ("file_name", "keyword", "score")


def predict(
    images: Specs,
    model: PathLike,
    *,
    keywords: Keywords | None = None,
    prompt: str | None = None,
    top_k: int | None = None,
    root: PathLike | None = None,
    device: str | torch.device = "auto",
    on_error: Callable[[str], object] | None = None,
) -> pd.DataFrame:
    """Return a row of `file_name`, `keyword` and `score` for each image and keyword.

    CLIP's score is a cosine. A tagger's is the probability that a caption contains the keyword.

    Args:
        images: One or more of: `flickr8k:SUBSET`, a directory, an image, a table, a DataFrame.
        model: `hf:ID` or the directory of a CLIP model, or a run of `train`.
        keywords: A text file, or a list. Default: those of the run, or `KEYWORDS`.
        prompt: For CLIP: `word` (the default), `photo of`, or a template with `{keyword}`.
        top_k: Keep this many keywords of each image, best first. Default: all, in their order.
        root: The data root, which holds Flickr8k and any cached features. No cache is written.
        device: A torch device, or `auto`.
        on_error: Receives the message for each unreadable image, which is then left out. By
            default, such an image raises.
    """
    if top_k is not None and top_k < 1:
        raise UsageError(f"top_k is {top_k}. Give an integer of 1 or more.")
    tables = [select_audio_clips(*_read_images(spec, root)).table for spec in format_specs(images)]
    paths = [path for table in tables for path in table.get_audio_paths()]
    names = [name for table in tables for name in table.values("fname")]
    if len(set(names)) < len(set(zip(names, paths, strict=True))):
        names = paths  # two directories have a file of the same name
    run, torch_device = open_run(model), resolve_device(device)
    if run and prompt:
        raise UsageError(f"{model} is a tagger, which takes no prompt. Leave it out.")
    keyword_list = _resolve_keywords(keywords, [run])
    (scorer,) = _load_scorers(model, run, keyword_list, [prompt or "word"], torch_device)

    def report_error(image: SkippedClip) -> None:
        if on_error is None:
            raise AudioError(image.message, image.problem)
        on_error(image.message)

    cache = find_float32_cache(resolve_root(root), scorer.encoder.identity)
    scores, is_scored = np.zeros((len(names), len(keyword_list))), np.zeros(len(names), bool)
    frames = iter_clip_frames(tables, cache, lambda: scorer.encoder, report_error, "Scoring")
    with closing(frames):
        for row, features in frames:
            scores[row] = score_features(scorer.score, [features], torch_device)[0]
            is_scored[row] = True
    rows = np.flatnonzero(is_scored & ~pd.Index(names).duplicated())
    scores = scores[rows]
    columns = (
        np.argsort(-scores, kind="stable")[:, :top_k] if top_k else np.indices(scores.shape)[1]
    )
    values = (
        np.array(names, object)[rows].repeat(columns.shape[1]),
        np.array(keyword_list, object)[columns].ravel(),
        np.take_along_axis(scores, columns, 1).ravel(),
    )
    return pd.DataFrame(dict(zip(PREDICTION_COLUMNS, values, strict=True)))


def evaluate(
    images: Spec,
    models: PathLike | Sequence[PathLike],
    *,
    keywords: Keywords | None = None,
    prompts: str | Sequence[str] = tuple(PROMPTS),
    per: str = "caption",
    resamples: int = DEFAULT_RESAMPLES,
    root: PathLike | None = None,
    device: str | torch.device = "auto",
) -> list[KeywordScores]:
    """Score each model, and a CLIP model with each prompt, against the captions of `images`.

    The features go into the embedding cache under `root`. An image on which one of the taggers was
    trained is left out for all models.

    Args:
        images: `flickr8k:SUBSET`, or a table or a DataFrame of `file_name` and `caption`.
        models: One or more, each as for `predict`.
        keywords: A text file, or a list. Default: those of the first run, or `KEYWORDS`.
        prompts: For the CLIP models, each as for `predict`.
        per: `caption` makes each caption an example. `image` takes the union of its captions.
        resamples: Number of bootstrap resamples.
        root: The data root.
        device: A torch device, or `auto`.
    """
    validate_choice("value of `per`", per, UNITS)
    validate_resampling(resamples, 0)
    selection, table = _read_images(format_spec(images), root)
    model_list = [models] if isinstance(models, str | os.PathLike) else models
    prompt_list = [prompts] if isinstance(prompts, str) else list(dict.fromkeys(prompts))
    runs, torch_device = {model: open_run(model) for model in model_list}, resolve_device(device)
    keyword_list = _resolve_keywords(keywords, list(runs.values()))
    table, caveats = _exclude_training_images(table, runs, selection.root)
    labels, results = Labels(table, keyword_list, per), []
    for model, run in runs.items():
        scorers = _load_scorers(model, run, keyword_list, prompt_list, torch_device)
        (features,) = ensure_embedded(
            (selection, table), encoder=scorers[0].encoder, root=selection.root
        )
        for scorer in scorers:
            rows = map(features.read, range(len(features)))
            scores = score_features(scorer.score, rows, torch_device)
            result = labels.evaluate(scorer.name, scores, caveats[model], resamples)
            results.append(replace(result, parameter_count=scorer.parameter_count))
    return results


def train(
    out: PathLike,
    recipe: PathLike = RUN_KIND,
    *,
    keywords: Keywords | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> TrainResult:
    """Train or resume a tagger on a frozen trunk, and score it on the test sets.

    Args:
        out: The run directory.
        recipe: `keywords` for the MLP, `keywords-gmlp`, or a TOML file that extends one of them.
        keywords: A text file, or a list. Default: the recipe's.
        settings: Overrides of the recipe, such as `{"epochs": 10}`.
        **options: `train`, `val`, `test`, `encoder`, `cache`, `root` and `device`, as for the
            `train` of a captioner.
    """
    overrides = {} if keywords is None else {"keywords": read_keywords(keywords)}
    return recipes.train(out, recipe, settings={**(settings or {}), **overrides}, **options)


def _read_images(spec: str, root: PathLike | None) -> tuple[Selection, ClipTable]:
    check_extra_installed("vision", "Scoring keywords", "transformers")
    selection = select_media(parse_spec(spec, resolve_root(root)), IMAGES)
    return selection, read_selection(selection, needs_audio=True, media=IMAGES)


def _resolve_keywords(keywords: Keywords | None, runs: Sequence[RunFolder | None]) -> list[str]:
    stored = (run.settings.get("keywords", KEYWORDS) for run in runs if run)
    return read_keywords(next(stored, KEYWORDS) if keywords is None else keywords)


def _load_scorers(
    model: PathLike,
    run: RunFolder | None,
    keywords: Sequence[str],
    prompts: Sequence[str],
    device: torch.device,
) -> list[Scorer]:
    if not list(map(resolve_prompt, prompts)):  # before any download
        raise UsageError(f"`prompts` is empty. Give one of: {', '.join(PROMPTS)}.")
    if run:
        return [load_tagger_scorer(run, keywords, device)]
    return load_zero_shot_scorers(model, keywords, prompts, device)


def _exclude_training_images(
    table: ClipTable, runs: Mapping[PathLike, RunFolder | None], root: Path
) -> tuple[ClipTable, dict[PathLike, list[str]]]:
    """Return the images on which none of `runs` was trained, and the caveats of each model."""
    if not any(runs.values()):
        return table, {model: [] for model in runs}
    images = ClipList.from_table(table, root).attach_hashes()
    overlaps = {model: find_run_overlap(run, images) for model, run in runs.items() if run}
    is_kept = ~np.any([overlap.is_trained_on for overlap in overlaps.values()], axis=0)
    if not is_kept.any():
        raise DataError(f"A tagger was trained on every image of {table.name}. Give a test set.")
    notes = []
    if count := (~is_kept).sum():
        notes.append(f"{count:,} images on which a tagger was trained are left out.")
        log.warning("%s: %s", table.name, *notes)
    caveats = {model: each.list_caveats("image", is_kept) for model, each in overlaps.items()}
    return table.take(is_kept), {model: notes + caveats.get(model, []) for model in runs}
