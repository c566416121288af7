"""The retrieval system's part of a run: its network, its training module and its evaluation."""

import tempfile
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from aac_datasets.backends.device import exact_float32
from aac_datasets.base.environment import expand_path
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.encoders import Encoder
from aac_datasets.encoders.pretraining import check_pretraining_overlap
from aac_datasets.encoders.sentence import SentenceEncoder
from aac_datasets.recipes.data import ClipSet, DataPlan, RunData
from aac_datasets.recipes.encoder import EmbeddingSource
from aac_datasets.recipes.frames import FrameLoader, MemoryBudget, compute_channel_statistics
from aac_datasets.recipes.runs import (
    InitModel,
    PreparedRuns,
    RunInputs,
    RunParts,
    RunRequest,
    SharedData,
)
from aac_datasets.retrieval.model import (
    BANK_FILE,
    RUN_KIND,
    TEXT_MODEL_DIRECTORY,
    TEXT_MODEL_FACT,
    TOKENIZER_FILE,
    TrainedModel,
)
from aac_datasets.retrieval.module import RetrievalModule
from aac_datasets.retrieval.network import DualEncoder
from aac_datasets.retrieval.recipe import INHERITED_SETTINGS, RetrievalRecipe
from aac_datasets.retrieval.texts import TextStore
from aac_datasets.training import Ranks, RunFolder
from aac_datasets.training.checkpoints import write_weights
from aac_datasets.training.errors import check_model_fits_in_memory
from aac_datasets.training.results import (
    QUERIES_DIRECTORY,
    EvaluationResult,
    record_test_results,
    reserve_file_stem,
)
from aac_datasets.training.trainer import fork_seeded_rng

_STATISTICS_TEXT_COUNT = 512


@dataclass(frozen=True)
class _Inputs(RunInputs):
    recipe: RetrievalRecipe  # with the sizes and the text model of `init`
    parent: TrainedModel | None  # the model of `init`
    text_model: str  # where the sentence model is loaded from

    def get_key(self) -> Hashable:
        return super().get_key(), self.text_model


@dataclass(frozen=True)
class _Data(RunData):
    texts: TextStore


class RetrievalRuns(PreparedRuns[_Inputs, _Data]):
    """The runs of the recipe `retrieval`."""

    kind = RUN_KIND
    recipe_class = RetrievalRecipe
    changeable_settings = ("model.text_model",)  # its hash is a fact

    def __init__(
        self, requests: Sequence[RunRequest], encoder: Encoder | None, root: Path, ranks: Ranks
    ) -> None:
        self._load_text_model = cache(lambda name: SentenceEncoder(name).to(ranks.device))
        super().__init__(requests, encoder, root, ranks)

    def create_inputs(self, request: RunRequest, plan: DataPlan) -> _Inputs:
        recipe = request.recipe
        assert isinstance(recipe, RetrievalRecipe)
        if not recipe.init:
            return _Inputs(plan, recipe, None, None, recipe.model.text_model)
        run = RunFolder.open(recipe.init, RUN_KIND)
        parent = TrainedModel.from_run(run, self.root, torch.device("cpu"))
        architecture = parent.network.architecture
        if recipe.model.tuned_layers < architecture.tuned_layers:
            raise UsageError(
                f"--init has tuned {architecture.tuned_layers} layer(s) of its text model. "
                f"Add: --set tuned_layers={architecture.tuned_layers}"
            )
        inherited = {name: getattr(architecture, name) for name in INHERITED_SETTINGS}
        recipe = replace(recipe, model=replace(recipe.model, **inherited))
        init = InitModel(parent.reference, parent.digest[:16], run)
        return _Inputs(plan, recipe, init, parent, parent.network.text_encoder.name)

    def load_auxiliary_models(self, inputs: Sequence[_Inputs]) -> None:
        for each in inputs:
            text_encoder = self._load_text_model(each.text_model)
            with torch.device("meta"):
                network = DualEncoder(replace(each.recipe.model, members=1), 1, text_encoder)
            count = sum(p.numel() for p in network.parameters() if p.requires_grad)
            advice = "Lower model.members or model.width."
            check_model_fits_in_memory(count * each.recipe.model.members, self.ranks.device, advice)

    def build_data(
        self, inputs: _Inputs, data: RunData, source: EmbeddingSource
    ) -> tuple[_Data, dict[str, Any]]:
        train = [s.select(list(map(bool, s.captions))) for s in data.train]
        if sum(map(len, train)) < 2:
            raise DataError("Training needs two or more clips with captions. Add clips to --train.")
        for clip_set in (*data.val, *data.test):
            if len(clip_set) < 2 or not any(clip_set.captions):
                raise DataError(
                    f"{clip_set.name} needs two or more clips, with captions. To rank clips "
                    "without captions, use `search`, or `evaluate` with --queries."
                )
        text_encoder = self._load_text_model(inputs.text_model)
        texts = TextStore(_iter_captions([*train, *data.val, *data.test]), text_encoder)
        result = _Data(**vars(replace(data, train=train)), texts=texts)
        return result, {TEXT_MODEL_FACT: text_encoder.compute_hash()}

    def build_parts(self, inputs: _Inputs, shared: SharedData[_Data]) -> RunParts:
        network = self._build_network(inputs, shared)
        module = RetrievalModule(network, shared.data, shared.data.texts, inputs.recipe, self.ranks)
        record_results = partial(self._record_results, module, inputs.recipe, shared)
        return RunParts(
            module,
            partial(_save_text_model, self._load_text_model(inputs.text_model)),
            lambda run: self.ranks.run_on_rank_zero(partial(record_results, run)),
            sum(p.numel() for p in network.parameters() if not p.requires_grad),
        )

    def _build_network(self, inputs: _Inputs, shared: SharedData[_Data]) -> DualEncoder:
        """Return a seeded new network, or a copy of that of `init`."""
        recipe, train = inputs.recipe, shared.data.train
        text_encoder = frozen_encoder = self._load_text_model(inputs.text_model)
        if recipe.model.tuned_layers:  # the runs of a sweep share only a frozen model
            text_encoder = SentenceEncoder(inputs.text_model, recipe.model.tuned_layers)
        with fork_seeded_rng(recipe.seed):
            network = DualEncoder(recipe.model, shared.encoder.dim, text_encoder)
        if inputs.parent:
            network.load_state_dict(inputs.parent.network.state_dict())
            return network
        if recipe.standardize:
            network.set_frame_statistics(*compute_channel_statistics(train))
        captions = list(_iter_captions(train))
        sample = captions[:: max(1, len(captions) // _STATISTICS_TEXT_COUNT)]
        network.set_sentence_statistics(frozen_encoder.embed_texts(sample).cpu())
        return network

    def _record_results(
        self,
        module: RetrievalModule,
        recipe: RetrievalRecipe,
        shared: SharedData[_Data],
        run: RunFolder,
    ) -> tuple[dict[str, Any], dict[str, Path]]:
        """Store the query bank, and score the test sets, or else the validation sets."""
        device, entries, paths = self.ranks.device, dict[str, Any](), {}
        with torch.no_grad(), exact_float32(device):
            bank = module.compute_bank(recipe.scoring.bank_size)
            if not (run.path / BANK_FILE).exists():  # rewriting it could invalidate the indexes
                write_weights(run.path / BANK_FILE, {"vectors": bank})
            for clip_set in shared.data.test or shared.data.val:
                name, loader = clip_set.name, FrameLoader([clip_set], MemoryBudget(device))
                ranking = module.rank_clips(clip_set, loader, bank)
                paths[name] = run.path / QUERIES_DIRECTORY / f"{reserve_file_stem(run, name)}.csv"
                ranking.write_hits(paths[name])
                has_seen, caveats = check_pretraining_overlap(shared.encoder, clip_set.table)
                result = EvaluationResult(
                    {"encoder_has_heard_it": has_seen} | ranking.to_dict(),
                    caveats + shared.leakage_caveats[name],
                    ranking.write_per_clip,
                )
                entries |= record_test_results(run, {name: result})
        return entries, paths


def _iter_captions(clip_sets: Sequence[ClipSet]) -> Iterator[str]:
    return (text for clip_set in clip_sets for texts in clip_set.captions for text in texts)


def _save_text_model(encoder: SentenceEncoder, run: RunFolder) -> None:
    """Store the tokenizer in `run`, and also a local model, so that the run is portable."""
    if not (run.path / TOKENIZER_FILE).exists():
        encoder.export_tokenizer(run.path / TOKENIZER_FILE)
    destination = run.path / TEXT_MODEL_DIRECTORY
    if expand_path(encoder.name).is_dir() and not destination.exists():
        with tempfile.TemporaryDirectory(prefix=".", dir=run.path) as directory:
            encoder.save(Path(directory, TEXT_MODEL_DIRECTORY))
            Path(directory, TEXT_MODEL_DIRECTORY).rename(destination)
