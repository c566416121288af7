"""Train a grid of emotion models: one run (a trial) per feature, head and target."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.device import resolve_device
from aac_datasets.backends.workload import get_training_process_count
from aac_datasets.base.config import (
    Config,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    apply_overrides,
)
from aac_datasets.base.environment import PathLike, expand_path, resolve_root
from aac_datasets.base.errors import DataError, MissingDataError, UsageError, format_names
from aac_datasets.base.parallel import iter_in_processes
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.base.tables import write_csv
from aac_datasets.corpora.segments import format_fragment
from aac_datasets.overlap.leakage import compute_data_digest
from aac_datasets.speech.emotion.alignment import AlignedFeatures, Float64Array
from aac_datasets.speech.emotion.corpus import SPLITS
from aac_datasets.speech.emotion.data import Recording, load_corpus, validate_splits
from aac_datasets.speech.emotion.feature_spec import (
    CONTROL,
    DEFAULT_HEADS,
    DEFAULT_TARGETS,
    SHARED_TFIDF,
    FeatureSource,
    FeatureSpec,
    parse_feature,
    parse_hidden_size,
)
from aac_datasets.speech.emotion.features import (
    ExtractionResult,
    FeatureExtractor,
    get_missing_input,
    validate_inputs,
)
from aac_datasets.speech.emotion.model import EmotionModel, compute_ccc, compute_metrics
from aac_datasets.speech.emotion.results import (
    GRID_KIND,
    IDF_FILE,
    RUN_KIND,
    RUNS_DIRECTORY,
    Prediction,
    Result,
    write_results_table,
    write_run_outputs,
    write_scores,
)
from aac_datasets.speech.emotion.text_features import TfidfModel
from aac_datasets.training import Course, LoopSettings, Ranks, fit, start_run
from aac_datasets.training.errors import translate_memory_errors
from aac_datasets.training.module import Examples, split_into_batches
from aac_datasets.training.run_directory import SCORES_FILE, find_resumable_run
from aac_datasets.training.trainer import fork_seeded_rng

log = logging.getLogger(__name__)

_MIN_STEPS_PER_WORKER = 5000  # summed over trials; starting a process takes seconds
_MIN_VARIANCE = 1e-12


@dataclass(frozen=True)
class EmotionConfig(Config):
    """The settings of every trial. Field names are the keys of `--set` and `run.json`."""

    epochs: PositiveInt = 500  # the maximum
    patience: NonNegativeInt = 15
    learning_rate: NonNegativeFloat = 1e-3
    batch_size: PositiveInt = 1  # recordings; the loss is one CCC over their concatenation
    seed: NonNegativeInt = 0
    plots: NonNegativeInt = 3  # number of test recordings to plot


def train(
    corpus: PathLike,
    out: PathLike,
    *,
    features: str | Iterable[str] | None = None,
    heads: str | Iterable[str] | None = None,
    targets: str | Iterable[str] | None = None,
    transcripts: PathLike | None = None,
    splits: PathLike | None = None,
    language: str | None = None,
    settings: Mapping[str, Any] | None = None,
    root: PathLike | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
) -> list[Result]:
    """Train or resume a grid, as `aac-datasets speech emotion train` does.

    Args:
        corpus: A corpus directory, or a CSV of paths.
        out: The grid's directory. Further features, heads and targets are added to it.
        features: Feature names. The default is `logmel`, and `tfidf` if there are transcripts.
            The control `speaking` is added if every recording has a transcript or turns.
        heads: `linear`, or `gru` and a hidden size. The default is linear and three GRUs.
        targets: The rated dimensions. The default is arousal and valence, where they are rated.
        transcripts: A directory of transcripts that replace the corpus's.
        splits: A CSV of `name`, and `split` or `speaker`.
        language: A language code, for a text model with language embeddings.
        settings: Overrides of `EmotionConfig`, such as `{"epochs": 5}`.
        root: The data root, which holds the embedding cache.
        device: "auto" or a torch device.
        workers: Trials to run at once. The default is one per core on a CPU, else 1.

    Returns:
        A result for every finished run in `out`.
    """
    config = apply_overrides(EmotionConfig(), settings or {}, "settings")
    device, root, output_directory = resolve_device(device), resolve_root(root), expand_path(out)
    specs = [parse_feature(name) for name in _to_list(features or ())]
    heads = {head.lower() for head in _to_list(heads or DEFAULT_HEADS)}
    heads = sorted(heads, key=parse_hidden_size, reverse=True)  # the slowest trials start first
    targets = list(dict.fromkeys(target.lower() for target in _to_list(targets or ())))
    existing_run = find_resumable_run(output_directory, GRID_KIND, asdict(config), ["plots"])

    paths = (None if path is None else expand_path(path) for path in (transcripts, splits))
    all_recordings = load_corpus(expand_path(corpus), targets or DEFAULT_TARGETS, *paths)
    recordings = [recording for recording in all_recordings if recording.ratings]
    rated_targets = [t for t in DEFAULT_TARGETS if any(t in r.ratings for r in recordings)]
    targets = targets or rated_targets or [DEFAULT_TARGETS[0]]
    for target in targets:
        _validate_ratings(target, recordings, config.batch_size)
    caveats = validate_splits(all_recordings, root)
    specs = _select_features(specs, recordings)
    extractor = FeatureExtractor(recordings, device, language, _fit_tfidf(specs, recordings), root)

    # A later call may add a target, but not change the ratings of one that has runs.
    stored_digests = existing_run.facts.get("ratings", {}) if existing_run else {}
    facts = {
        "recordings": {r.name: _describe_recording(r) for r in all_recordings},
        "ratings": stored_digests | {t: _digest_ratings(recordings, t) for t in targets},
    }
    may_change = ["plots", *(f"ratings.{t}" for t in targets if t not in stored_digests)]
    with (
        start_run(output_directory, GRID_KIND, asdict(config), facts, Ranks(), may_change),
        translate_memory_errors(),
    ):
        rows = ((r.name, r.split, r.speaker) for r in all_recordings)
        write_csv(output_directory / "splits.csv", ("name", "split", "speaker"), rows)
        grid = product(heads, specs, targets)
        trials = _create_trials(output_directory, grid, extractor, config, caveats)
        try:
            _run_trials(trials, workers or get_training_process_count(device))
        finally:  # an interrupted grid still lists its finished runs
            results = write_results_table(output_directory)
    return results


class Example(NamedTuple):
    """One recording: an item of `features` per source, and the (steps,) ratings of one target."""

    name: str
    split: str
    features: list[AlignedFeatures]
    ratings: Float64Array


@dataclass(frozen=True)
class Trial:
    """One run of the grid, with all its inputs, so that it can be sent to a worker process."""

    directory: Path
    feature: FeatureSpec
    head: str
    target: str
    config: EmotionConfig
    examples: list[Example]
    source_identities: list[dict[str, Any]]
    language: str | None
    tfidf: TfidfModel | None
    device: torch.device
    caveats: Mapping[str, list[str]]  # of the leakage check, by split

    @property
    def is_finished(self) -> bool:
        splits = [example.split for example in self.examples]
        expected_plot_count = min(self.config.plots, splits.count("test") or splits.count("val"))
        plot_count = len(list(self.directory.glob("prediction-*.png")))
        return (self.directory / SCORES_FILE).is_file() and plot_count >= expected_plot_count

    def run(self) -> None:
        """Train or resume, then score. A finished run is only validated against its inputs."""
        config, ranks = self.config, Ranks(self.device)
        settings = {
            "feature": str(self.feature),
            "head": self.head,
            "target": self.target,
            "language": self.language,
            **asdict(config),
        }
        ratings = np.concatenate([example.ratings for example in self.examples])
        dims = [each.vectors.shape[1] for each in self.examples[0].features]
        facts = {
            "sources": dict(enumerate(self.source_identities)),
            "dims": dims,
            "ratings": hashlib.sha256(np.nan_to_num(_round_ratings(ratings)).data).hexdigest()[:32],
        }
        # "sources" covers every effect that `feature` and `language` have on the weights.
        may_change = ("feature", "language", "plots")
        with start_run(self.directory, RUN_KIND, settings, facts, ranks, may_change) as run:
            if self.is_finished:
                write_scores(run, run.scores(), self.caveats)
                return
            if self.tfidf:
                run.write(IDF_FILE, self.tfidf.to_dict())
            with fork_seeded_rng(config.seed):
                model = EmotionModel(self.feature, dims, self.head)
            loop_settings = LoopSettings(
                config.epochs,
                config.seed,
                select_by="ccc",
                higher_is_better=True,
                patience=config.patience,
                show_progress=False,
            )
            fit(EmotionModule(model, self.examples, config, self.device), run, loop_settings, ranks)
            with torch.no_grad():
                predictions = [
                    Prediction(name, split, ratings, model.forward_fast(features).cpu().numpy())
                    for name, split, features, ratings in self.examples
                    if split != "train"
                ]
            write_run_outputs(run, predictions, config.plots, self.caveats)


class EmotionModule(Course):
    """Trains `model` with the loss 1 - CCC. It keeps only the train and val `examples`."""

    prefetch_batches = 0  # the features are in memory

    def __init__(
        self,
        model: EmotionModel,
        examples: Sequence[Example],
        config: EmotionConfig,
        device: torch.device,
    ) -> None:
        self._train = [example for example in examples if example.split == "train"]
        self._val = [example for example in examples if example.split == "val"]
        model.fit_statistics([e.features for e in self._train], [e.ratings for e in self._train])
        self.model: EmotionModel = model.to(device)
        self.optimizer = torch.optim.Adam(model.parameters(), fused=True)
        self._config, self._device = config, device

    def batches(self, epoch: int, random: np.random.Generator) -> Sequence[Examples]:
        return split_into_batches(random.permutation(len(self._train)), self._config.batch_size)

    def loss(self, indices: Examples) -> Tensor:
        return 1 - compute_ccc(*self._predict_rated_steps([self._train[i] for i in indices]))

    def weight(self, examples: Examples) -> float:
        return 1

    def rate(self, epoch: int, update: int) -> float:
        return self._config.learning_rate

    def validate(self, epoch: int) -> dict[str, float]:
        scores = compute_metrics(*self._predict_rated_steps(self._val))
        return {"loss": 1 - scores["ccc"]} | scores

    def _predict_rated_steps(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        predictions = torch.cat([self.model.forward_fast(example.features) for example in examples])
        ratings = np.concatenate([example.ratings for example in examples], dtype=np.float32)
        rated_steps = np.flatnonzero(~np.isnan(ratings))
        return predictions[rated_steps], torch.from_numpy(ratings[rated_steps]).to(self._device)


def _validate_ratings(target: str, recordings: Sequence[Recording], batch_size: int) -> None:
    rated = [recording for recording in recordings if target in recording.ratings]
    by_split = {split: [r.ratings[target] for r in rated if r.split == split] for split in SPLITS}
    for split in ("train", "val"):
        if not by_split[split]:
            raise MissingDataError(
                f"No recording of the split {split} has ratings of {target}. Check --targets "
                "against the ratings' columns or directories, and give train and val recordings."
            )
        if np.nanvar(np.concatenate(by_split[split])) < _MIN_VARIANCE:
            raise DataError(f"The {split} ratings of {target} are constant, so they have no CCC.")
    if batch_size == 1 and max(map(np.nanvar, by_split["train"])) < _MIN_VARIANCE:
        raise DataError(
            f"The ratings of {target} are constant within each recording, and the CCC is computed "
            "per batch. Use several recordings per batch: --set batch_size=16."
        )
    if not by_split["test"]:
        log.warning("No test recording has ratings of %s: only val is scored.", target)
    if unrated := [r.name for r in recordings if target not in r.ratings]:
        log.warning("Skipping recordings with no ratings of %s: %s", target, format_names(unrated))


def _select_features(
    requested: Sequence[FeatureSpec], recordings: Sequence[Recording]
) -> list[FeatureSpec]:
    """Add the control to `requested`, whose default is the features that need no download."""

    def filter_available(*kinds: str) -> list[FeatureSpec]:
        return [
            FeatureSpec((source,))
            for source in map(FeatureSource, kinds)
            if not any(get_missing_input(source, recording) for recording in recordings)
        ]

    for source in dict.fromkeys(source for spec in requested for source in spec.sources):
        validate_inputs(source, recordings, "Give --transcripts DIR, with a file for each.")
    if not (control := filter_available(CONTROL)):
        log.warning("The control `speaking` is skipped: not every recording has a transcript.")
    specs = list(dict.fromkeys([*(requested or filter_available("logmel", "tfidf")), *control]))
    by_slug: dict[str, FeatureSpec] = {}
    for spec in specs:
        if (other := by_slug.setdefault(_slugify(spec.label), spec)) != spec:
            raise UsageError(f"{other} and {spec} would share a run directory. Rename a file.")
    return specs


def _fit_tfidf(specs: Sequence[FeatureSpec], recordings: Sequence[Recording]) -> TfidfModel | None:
    if not any(SHARED_TFIDF in spec.sources for spec in specs):
        return None
    transcripts = [r.transcript for r in recordings if r.split == "train" and r.transcript]
    return TfidfModel.fit([text for transcript in transcripts for text in transcript.texts])


def _create_trials(
    grid_directory: Path,
    grid: Iterable[tuple[str, FeatureSpec, str]],
    extractor: FeatureExtractor,
    config: EmotionConfig,
    caveats: Mapping[str, list[str]],
) -> list[Trial]:
    """Create a trial per (head, feature, target) of `grid`, extracting each source once."""
    extracted: dict[tuple[FeatureSource, str], ExtractionResult] = {}

    def extract_source(source: FeatureSource, target: str) -> ExtractionResult:
        key = source, target if source.kind == "lexicon" else ""
        if key not in extracted:
            extracted[key] = extractor.extract(source, target)
        return extracted[key]

    def create_trial(head: str, spec: FeatureSpec, target: str) -> Trial:
        results = [extract_source(source, target) for source in spec.sources]
        examples = [
            Example(r.name, r.split, [each.features[index] for each in results], r.ratings[target])
            for index, r in enumerate(extractor.recordings)
            if target in r.ratings
        ]
        return Trial(
            grid_directory / RUNS_DIRECTORY / f"{_slugify(target)}_{_slugify(spec.label)}_{head}",
            spec,
            head,
            target,
            config,
            examples,
            [result.identity for result in results],
            extractor.language,
            extractor.tfidf if SHARED_TFIDF in spec.sources else None,
            extractor.device,
            caveats,
        )

    return [create_trial(*combination) for combination in grid]


def _run_trials(trials: Sequence[Trial], num_workers: int) -> None:
    """Parallelize over processes: a GRU step is too small to divide among threads."""
    pending = []
    for trial in trials:
        if trial.is_finished:
            trial.run()  # validates its inputs
        else:
            pending.append(trial)
    step_count = sum(len(example.ratings) for trial in pending for example in trial.examples)
    num_workers = max(1, min(num_workers, step_count // _MIN_STEPS_PER_WORKER))
    with create_progress_bar("Training", len(trials), "run") as bar:
        bar.update(len(trials) - len(pending))
        for _ in iter_in_processes(Trial.run, pending, num_workers):
            bar.update()


def _describe_recording(recording: Recording) -> dict[str, str]:
    """Return the entry of `recording` in the grid's `run.json`."""
    audio = recording.clip.file_hash + format_fragment(*recording.bounds)
    description = {"split": recording.split, "audio": audio}
    if transcript := recording.transcript:
        content = [transcript.starts.tolist(), transcript.ends.tolist(), transcript.texts]
        description["transcript"] = _hash_json(content)
    return description


def _digest_ratings(recordings: Sequence[Recording], target: str) -> str:
    rated = (recording for recording in recordings if target in recording.ratings)
    return compute_data_digest(
        ([r.clip], [_round_ratings(r.ratings[target]).tolist()]) for r in rated
    )


def _round_ratings(ratings: Float64Array) -> Float64Array:
    return ratings.round(6) + 0  # adding 0 turns -0.0 into 0.0


def _hash_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def _slugify(label: str) -> str:
    slug = re.sub(r"[^\w+]+", "-", label.lower())
    return slug if len(slug) <= 80 else f"{slug[:71]}-{_hash_json(slug)[:8]}"


def _to_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
