"""Predict the ratings of a new recording with a trained run."""

import json
import logging
from collections.abc import Sequence

import pandas as pd
import torch

from aac_datasets.backends.agreement import check_against_cpu
from aac_datasets.backends.device import exact_float32, resolve_device
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import DataError, MissingDataError, UsageError
from aac_datasets.speech.emotion.alignment import Float32Array, get_step_times
from aac_datasets.speech.emotion.data import Recording, load_recording
from aac_datasets.speech.emotion.feature_spec import SHARED_TFIDF, FeatureSpec, parse_feature
from aac_datasets.speech.emotion.features import (
    FeatureExtractor,
    get_missing_input,
    validate_inputs,
)
from aac_datasets.speech.emotion.model import EmotionModel
from aac_datasets.speech.emotion.results import GRID_KIND, IDF_FILE, RUN_KIND, list_finished_runs
from aac_datasets.speech.emotion.text_features import TfidfModel
from aac_datasets.training import RunFolder
from aac_datasets.training.checkpoints import load_trainable_state, read_weights

log = logging.getLogger(__name__)


def predict(
    model: PathLike,
    audio: PathLike | None = None,
    *,
    transcript: PathLike | None = None,
    feature: str | None = None,
    device: str | torch.device = "auto",
) -> pd.DataFrame:
    """Predict each target of `model` every 100 ms.

    Args:
        model: A run or a grid. In a grid, each target uses the run with the best validation CCC
            among those whose inputs are given.
        audio: The recording's audio file.
        transcript: Its timed transcript: a CSV or Audacity labels.
        feature: Restricts the runs to this feature, and gives the current paths of its files.
        device: "auto" or a torch device.

    Returns:
        A row per step, with the column `time` in seconds and a column per target.
    """
    if audio is None and transcript is None:
        raise UsageError("Give a recording's audio, its transcript, or both.")
    directory, device = RunFolder.open(model), resolve_device(device)
    is_grid = directory.kind == GRID_KIND
    runs = list_finished_runs(directory.path) if is_grid else [RunFolder.open(model, RUN_KIND)]
    if not runs:
        raise MissingDataError(f"{directory.path} has no finished run. Run its command again.")
    recording = load_recording(
        *(None if p is None else expand_path(p) for p in (audio, transcript))
    )
    columns = {"time": get_step_times(recording.step_count)}
    for run, spec in _select_best_runs(runs, recording, feature):
        log.info("%s: %s", run.settings["target"], run.path)
        columns[run.settings["target"]] = _predict_target(run, spec, recording, device).astype(
            float
        )
    return pd.DataFrame(columns)


def _select_best_runs(
    runs: Sequence[RunFolder], recording: Recording, feature_name: str | None
) -> list[tuple[RunFolder, FeatureSpec]]:
    """Return one run per target, with the feature to extract for it."""
    candidates = [(run, parse_feature(run.settings["feature"])) for run in runs]
    if feature_name is not None:
        requested = parse_feature(feature_name)
        labels = sorted({spec.label for _, spec in candidates})
        same_label = [run for run, spec in candidates if spec.label == requested.label]
        same_kinds = [run for run, spec in candidates if _get_kinds(spec) == _get_kinds(requested)]
        candidates = [(run, requested) for run in same_label or same_kinds]
        if not candidates:
            raise UsageError(
                f"No run has the feature {requested.label}. Choose from: {', '.join(labels)}."
            )

    def get_priority(candidate: tuple[RunFolder, FeatureSpec]) -> tuple[bool, float]:
        run, spec = candidate
        has_inputs = not any(get_missing_input(source, recording) for source in spec.sources)
        return has_inputs, run.scores().get("val", {}).get("ccc", 0)

    ascending = sorted(candidates, key=get_priority)
    best = {run.settings["target"]: (run, spec) for run, spec in ascending}
    return [best[target] for target in sorted(best)]


def _get_kinds(spec: FeatureSpec) -> list[str]:
    """Return the parts of `spec` that stay the same when a file or a model is renamed."""
    return [spec.fusion, *(str(s) if s.kind == "tfidf" else s.kind for s in spec.sources)]


def _predict_target(
    run: RunFolder, spec: FeatureSpec, recording: Recording, device: torch.device
) -> Float32Array:
    settings, features = run.settings, []
    with torch.random.fork_rng([]):
        model = EmotionModel(spec, run.facts["dims"], settings["head"])
    load_trainable_state(model, read_weights(run.weights_path)[0], run.weights_path)
    tfidf = TfidfModel.from_dict(run.read(IDF_FILE)) if SHARED_TFIDF in spec.sources else None
    extractor = FeatureExtractor([recording], device, settings["language"], tfidf)
    for source, stored_identity in zip(spec.sources, run.facts["sources"].values(), strict=True):
        validate_inputs(source, [recording], "Give the audio, or the transcript as --transcript.")
        result = extractor.extract(source, settings["target"])
        if json.loads(json.dumps(result.identity)) != stored_identity:
            raise DataError(
                f"{source} has changed since {run.path} was trained on it. "
                "Give the path of the original with --feature."
            )
        features += result.features
    with torch.no_grad(), exact_float32(device):
        model.to(device).eval()
        check_against_cpu(lambda: model.forward_fast(features), model, device, "prediction")
        predictions: Float32Array = model.forward_fast(features).cpu().numpy()
    return predictions
