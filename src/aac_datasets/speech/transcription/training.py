"""Fine-tune Whisper and score it on the test sets: one run, or the five of the transfer table."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from aac_datasets.base.config import apply_overrides
from aac_datasets.base.environment import PathLike, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_directory
from aac_datasets.base.tables import write_csv
from aac_datasets.encoders.identity import hash_tensors
from aac_datasets.selection.spec import Specs
from aac_datasets.speech.transcription.config import ComponentConfig, TranscriptionConfig
from aac_datasets.speech.transcription.data import DataSplits, UtteranceSet
from aac_datasets.speech.transcription.model import PretrainedWhisper
from aac_datasets.speech.transcription.module import ExampleSet, WhisperModule
from aac_datasets.speech.transcription.transcriber import (
    MODEL_DIRECTORY,
    RUN_KIND,
    Transcriber,
    evaluate_utterances,
    get_model_caveats,
    read_model_clips,
)
from aac_datasets.training import LoopSettings, Ranks, RunFolder, fit, joined_ranks, start_run
from aac_datasets.training.errors import translate_memory_errors
from aac_datasets.training.results import (
    INHERITED_ROLE,
    EvaluationResult,
    record_test_results,
    write_clip_lists,
)
from aac_datasets.training.run_directory import find_resumable_run, is_run_directory
from aac_datasets.training.trainer import fork_seeded_rng

log = logging.getLogger(__name__)

# A run records hashes of the model and the data, so their paths may change on resuming.
_MUTABLE_KEYS = ("data", "root", "model", "beam", "cache", "tensorboard")
_FROZEN, _TUNED = ComponentConfig(frozen=True), ComponentConfig()
_RANDOM = ComponentConfig(start="random")
# Run name -> (encoder, decoder)
_ABLATIONS = {
    "pretrained": (_FROZEN, _FROZEN),
    "from-scratch": (_RANDOM, _RANDOM),
    "new-decoder": (_FROZEN, _RANDOM),
    "tuned-decoder": (_FROZEN, _TUNED),
    "tuned": (_TUNED, _TUNED),
}


def train(
    out: PathLike,
    *,
    train: Specs,
    val: Specs,
    test: Specs = (),
    root: PathLike | None = None,
    device: str | torch.device = "auto",
    settings: Mapping[str, Any] | None = None,
) -> RunFolder:
    """Train or resume a run, and score it. A finished run is not repeated.

    Args:
        out: The run directory.
        train: One or more SPECs: `librispeech:SUBSET`, `flickr8k:SUBSET`, a CSV, a Dataset or a
            DataFrame.
        val: The SPECs that select the checkpoints.
        test: The SPECs that are scored at the end.
        root: The data root, which holds the corpora and the embedding cache.
        device: "auto" or a torch device. Under torchrun, every rank is used.
        settings: Overrides of `TranscriptionConfig`, such as `{"encoder.frozen": True}`.
    """
    config = apply_overrides(TranscriptionConfig(), settings or {}, "settings")
    if not config.is_trainable:
        raise UsageError(
            "The encoder and the decoder are frozen, so there is nothing to train. Use `evaluate`."
        )
    with joined_ranks(device) as ranks:
        return _run_training(out, config, DataSplits.read(train, val, test, root, ranks), ranks)


def transfer_table(
    out: PathLike,
    *,
    train: Specs,
    val: Specs,
    test: Specs,
    root: PathLike | None = None,
    device: str | torch.device = "auto",
    settings: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Run the ablation of frozen, fine-tuned and random components, as five runs under `out`.

    The arguments are those of `train`, but `settings` must not set `encoder` or `decoder`.
    Finished runs are not repeated.

    Returns:
        A row per run and test set, as in `<out>/table.csv`. Error rates are in percent.
    """
    config = apply_overrides(TranscriptionConfig(), settings or {}, "settings")
    if (config.encoder, config.decoder) != (_TUNED, _TUNED):
        raise UsageError("The table sets `encoder` and `decoder` for each row. Omit them.")
    directory = expand_path(out)
    if not is_run_directory(directory / next(iter(_ABLATIONS))):
        check_output_directory(directory, "a transfer table", lambda path: path.name in _ABLATIONS)
    rows = []
    with joined_ranks(device) as ranks:
        data = DataSplits.read(train, val, test, root, ranks)
        if not data.test:
            raise UsageError("The table needs a test set.")
        for name, (encoder, decoder) in _ABLATIONS.items():
            if ranks.is_rank_zero:
                log.info("%s: encoder %s; decoder %s", name, encoder, decoder)
            run_config = replace(config, encoder=encoder, decoder=decoder)
            run = _run_training(directory / name, run_config, data, ranks)
            scores = ranks.run_on_rank_zero(run.scores)
            rows += [
                {
                    "run": name,
                    "encoder": str(encoder),
                    "decoder": str(decoder),
                    "trainable_parameters": run.facts["trainable_parameters"],
                    "test": spec,
                    "wer": scores[spec]["wer"],
                    "low": scores[spec]["intervals"]["wer"][0],
                    "high": scores[spec]["intervals"]["wer"][1],
                    "caveats": scores[spec]["caveats"],
                }
                for spec in data.get_names()["test"]
            ]
        cells = [(row | {"caveats": " ".join(row["caveats"])}).values() for row in rows]
        ranks.run_on_rank_zero(lambda: write_csv(directory / "table.csv", list(rows[0]), cells))
    return rows


@translate_memory_errors()
def _run_training(
    output_directory: PathLike, config: TranscriptionConfig, data: DataSplits, ranks: Ranks
) -> RunFolder:
    if not (data.train and data.val):
        raise UsageError("Training needs a training set and a validation set.")
    settings = asdict(config) | {"data": data.get_names()}
    existing_run = find_resumable_run(output_directory, RUN_KIND, settings, _MUTABLE_KEYS)
    whisper = PretrainedWhisper(config.model)
    pretrained_hash = hash_tensors(whisper.model.state_dict())
    with fork_seeded_rng(config.seed):
        whisper.configure(config)
    transcriber = Transcriber(whisper, config.language, config.beam)
    train_set = ExampleSet(whisper, data.train, config.augmentation if config.augment else None)
    val_set = ExampleSet(whisper, data.val)
    inherited_clips = read_model_clips(config.model, data.root)
    model_caveats = ranks.run_on_rank_zero(
        lambda: [get_model_caveats(config.model, inherited_clips, each) for each in data.test]
    )
    facts = {
        "pretrained_weights": pretrained_hash,
        "train_clips": [each.digest for each in data.train],
        "val_clips": [each.digest for each in data.val],
        "root": str(data.root.absolute()),
        "left_out": train_set.dropped_count + val_set.dropped_count,
        "trainable_parameters": whisper.trainable_parameter_count,
    }
    may_change = (*_MUTABLE_KEYS, *_find_size_digest_keys(existing_run, data))
    with start_run(output_directory, RUN_KIND, settings, facts, ranks, may_change) as run:
        train_clips = [each.clip_list for each in data.train] if config.is_trainable else []
        for role, clip_lists in {"train": train_clips, INHERITED_ROLE: inherited_clips}.items():
            if clip_lists:
                ranks.run_on_rank_zero(partial(write_clip_lists, run.path, role, clip_lists))
        whisper.model.to(ranks.device)
        if config.is_trainable:
            if config.encoder.frozen and config.cache and not run.is_trained:
                for example_set in [val_set] if config.augment else [train_set, val_set]:
                    example_set.cache_encoder_states(data.root, ranks)
            module = WhisperModule(whisper, train_set, val_set, config, ranks)
            fit(module, run, _create_loop_settings(config), ranks)
            if not ranks.run_on_rank_zero((run.path / MODEL_DIRECTORY).exists):
                ranks.run_on_rank_zero(lambda: whisper.save(run.path / MODEL_DIRECTORY))
        for test_set, caveats in zip(data.test, model_caveats, strict=True):
            all_caveats = list(dict.fromkeys([*caveats, *data.caveats[test_set.name]]))
            _score_test_set(run, transcriber, test_set, all_caveats, ranks)
    return run


def _find_size_digest_keys(existing_run: RunFolder | None, data: DataSplits) -> list[str]:
    """Return the facts in which an older run stored this data's `size_digest`, to be replaced."""
    if existing_run is None:
        return []
    keys = [
        key
        for key, sets in {"train_clips": data.train, "val_clips": data.val}.items()
        if existing_run.facts.get(key) == [each.size_digest for each in sets]
    ]
    if keys:
        log.warning(
            "%s recorded the sizes of its audio files, not their content. If you have replaced "
            "audio since it started, train into another --out.",
            existing_run.path,
        )
    return keys


def _create_loop_settings(config: TranscriptionConfig) -> LoopSettings:
    return LoopSettings(
        config.epochs,
        config.seed,
        select_by=config.select_by,
        accumulation=config.accumulation,
        clip_norm=config.clip_norm,
        average=config.average,
        patience=config.patience,
        tensorboard=config.tensorboard,
    )


def _score_test_set(
    run: RunFolder,
    transcriber: Transcriber,
    test_set: UtteranceSet,
    caveats: list[str],
    ranks: Ranks,
) -> None:
    """Score `test_set`, unless `run` has a score for the same clips, beam size and caveats."""
    stored_scores = ranks.run_on_rank_zero(run.scores).get(test_set.name, {})
    conditions = {"test_clips": test_set.digest, "beam": transcriber.beam, "caveats": caveats}
    if conditions.items() <= stored_scores.items():
        return
    evaluation = evaluate_utterances(transcriber, test_set, ranks)
    result = EvaluationResult(evaluation.to_dict() | conditions, caveats, evaluation.write_per_clip)
    ranks.run_on_rank_zero(lambda: record_test_results(run, {test_set.name: result}))
