"""Save a `Model` as a run, for a network that was trained outside `train`."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from aac_datasets.base.environment import PathLike, expand_path, resolve_root
from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_directory, compute_content_hash
from aac_datasets.base.parallel import map_parallel
from aac_datasets.captioner.inputs import read_specs
from aac_datasets.captioner.model import (
    RUN_KIND,
    UNRECORDED_DATA,
    VOCABULARY_FILE,
    Model,
    load_network,
)
from aac_datasets.captioner.reranker import RERANKER_FILE, RERANKER_SECTION
from aac_datasets.corpora import ClipTable
from aac_datasets.datasets.base import AACDataset
from aac_datasets.encoders import EncoderIdentity, reload_encoder
from aac_datasets.encoders.loading import Weights
from aac_datasets.overlap.leakage import Clip, ClipList
from aac_datasets.recipes.caveats import UNLISTED_SUFFIX
from aac_datasets.recipes.snapshots import save_encoder_snapshot
from aac_datasets.selection.filters import get_metadata_durations
from aac_datasets.selection.spec import Specs
from aac_datasets.training.checkpoints import write_weights
from aac_datasets.training.results import write_clip_lists
from aac_datasets.training.run_directory import (
    OUTCOME_FILE,
    RUN_FILE,
    WEIGHTS_FILE,
    EpochLogger,
    RunFolder,
)


def save_run(
    model: Model,
    out: PathLike,
    *,
    train: Specs = (),
    log: Sequence[Mapping[str, float]] = (),
    settings: Mapping[str, Any] | None = None,
    weights: Weights | None = None,
    root: PathLike | None = None,
) -> Path:
    """Save `model` as a finished run, and return its directory. `model` is not modified.

    Args:
        model: The network, its vocabulary, and the identity of its encoder.
        out: The run's directory. It must be absent or empty.
        train: The Datasets, DataFrames or SPECs that the network was trained on, for the leakage
            check of a later `--init`. Without them, such a run's scores get a caveat.
        log: A row of numbers per epoch, such as `{"train_loss": 2.1}`, which `report` plots.
        settings: JSON-serializable values to record, such as the learning rate.
        weights: The local checkpoint of a ConvNeXt or CNN14 encoder, to store in the run.
        root: The data directory. Default: `$AAC_DATASETS_ROOT`, else the working directory.
    """
    output_directory, data_root = expand_path(out), resolve_root(root)
    _validate_model(model)
    try:
        user_settings = json.loads(json.dumps(dict(settings or {})))
        rows = [
            {"epoch": epoch} | {name: float(value) for name, value in row.items()}
            for epoch, row in enumerate(log, 1)
        ]
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(
            f"settings must be JSON-serializable, and log a list of dicts of numbers ({error})."
        ) from None
    if reserved_keys := sorted(user_settings.keys() & {"model", "search", RERANKER_SECTION}):
        raise UsageError(f"settings[{reserved_keys[0]!r}] is taken from the model. Rename the key.")
    with stage_directory(output_directory) as directory:
        if weights is not None:
            reload_encoder(model.encoder, weights=weights, root=data_root, device="cpu")  # verifies
        clip_lists = [
            _build_clip_list(table, data_root) for table in _iter_tables(train, data_root)
        ]
        facts = {"root": str(data_root.absolute())}
        run = write_model_files(model, directory, user_settings, facts, len(rows))
        save_encoder_snapshot(run, weights)
        placeholder = ClipList(UNRECORDED_DATA + UNLISTED_SUFFIX, [Clip("")], data_root)
        write_clip_lists(directory, "train", clip_lists or [placeholder])
        EpochLogger(directory, rows, tensorboard=False, is_enabled=True).close()
    return output_directory


def write_model_files(
    model: Model,
    directory: Path,
    settings: Mapping[str, Any] | None = None,
    facts: Mapping[str, Any] | None = None,
    epoch_count: int = 0,
) -> RunFolder:
    """Write the files that `Model.from_run` reads, with additional `settings` and `facts`."""
    architecture = model.network.architecture
    run = RunFolder(
        directory,
        RUN_KIND,
        {
            **(settings or {}),
            "model": {
                "width": architecture.width,
                "heads": architecture.heads,
                "layers": architecture.layers,
                "feedforward": architecture.feedforward,
                "dropout": architecture.dropout,
                "projection_dropout": architecture.projection_dropout,
            },
            **({RERANKER_SECTION: {}} if model.reranker else {}),
            "search": model.search.to_dict(),
        },
        {**(facts or {}), "encoder": model.encoder.to_dict(), "default_task": model.default_task},
    )
    run.write(RUN_FILE, run.to_dict())
    run.write(VOCABULARY_FILE, model.vocabulary.to_json())
    state = {name: tensor.float().clone() for name, tensor in model.network.state_dict().items()}
    write_weights(directory / WEIGHTS_FILE, state)
    if model.reranker:
        model.reranker.save(directory / RERANKER_FILE)
    # No checkpoint was selected by a validation score.
    outcome = {"epochs": epoch_count, "best_epochs": [], "select_by": None, "best_score": None}
    run.write(OUTCOME_FILE, outcome | {"seconds": None})
    return run


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose entries move to `output_directory` on success.

    Raises:
        UsageError: `output_directory` is a file, or has entries that are not hidden.
    """
    check_output_directory(output_directory, "a new directory")
    parent = output_directory if output_directory.exists() else output_directory.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=parent) as name:
        yield Path(name)
        output_directory.mkdir(exist_ok=True)
        # run.json is moved last, so an interrupted move leaves nothing that loads.
        for entry in sorted(Path(name).iterdir(), key=lambda entry: entry.name == RUN_FILE):
            entry.rename(output_directory / entry.name)


def _validate_model(model: Model) -> None:
    """Raise the errors that loading the saved run would raise."""
    if not isinstance(model, Model) or not isinstance(model.encoder, EncoderIdentity):
        raise UsageError(
            "model must be Model(network, vocabulary, identity), where identity is "
            "EmbeddingCache(directory).encoder or an Encoder's identity."
        )
    model.get_start_id()
    network, token_count = model.network, len(model.vocabulary)
    load_network(
        network.state_dict(),
        network.architecture,
        model.encoder.dim,
        token_count,
        "model.network",
        f"Save a finite Network with input_dim={model.encoder.dim}, vocabulary_size={token_count} "
        "and no additional layers.",
    )


def _iter_tables(specs: Any, root: Path) -> Iterator[ClipTable]:
    """Yield the clip tables of `specs`. Unlike a SPEC, a Dataset may have any transform."""
    if isinstance(specs, AACDataset):
        yield specs.table
    elif isinstance(specs, list | tuple | ConcatDataset):
        for spec in specs.datasets if isinstance(specs, ConcatDataset) else specs:
            yield from _iter_tables(spec, root)
    else:
        yield from (table for _, table in read_specs([specs], root))


def _build_clip_list(table: ClipTable, root: Path) -> ClipList:
    """List the clips of `table`, with the hashes of the files that are on disk."""
    clip_list = ClipList.from_table(table, root, float(np.nansum(get_metadata_durations(table))))
    paths = [path for path in {clip.path for clip in clip_list.clips} if Path(path).is_file()]
    hashes = dict(zip(paths, map_parallel(compute_content_hash, paths), strict=True))
    return clip_list.attach_hashes([hashes.get(clip.path, "") for clip in clip_list.clips])
