"""Training and captioning on an accelerator: the same results as on the CPU, with few launches."""

import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from aac_datasets import Captioner, train
from aac_datasets.backends.agreement import DeviceMismatchError
from aac_datasets.cache import embed
from aac_datasets.captioner import Architecture, Batch, Network, loss_sum
from aac_datasets.captioner.batch import pack_batches
from aac_datasets.captioner.trainer.evaluation import EvaluationSet
from aac_datasets.captioner.trainer.module import CaptionerModule
from aac_datasets.captioner.vocabulary import EOS
from aac_datasets.training import RunFolder
from aac_datasets.training.checkpoints import read_weights
from aac_datasets.training.trainer import _Trainer
from tests.support.caption_corpus import TINY_SETTINGS, write_clips, write_feature_clips
from tests.support.emulated_device import corrupt_operator, count_operations

# Two updates per epoch: 4 batches of 3 clips, then batches of 3 and 1.
SETTINGS = TINY_SETTINGS | {"batch_size": 3, "accumulation": 4, "max_tokens": 2, "average": 1}
NO_DROPOUT = {"dropout": 0, "projection_dropout": 0}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("features")
    counts = {"train": 16, "val": 2}
    tables = {role: write_feature_clips(directory / f"{role}.csv", n) for role, n in counts.items()}
    return tables | {"encoder": "precomputed", "root": directory}


@pytest.fixture
def train_run(options, tmp_path):
    def run_training(name, device, **settings):
        settings = SETTINGS | {"validate_every": 3} | settings
        return train(tmp_path / name, **options, settings=settings, device=device).folder

    return run_training


def read_losses(directory):
    log = RunFolder.open(directory).log()
    return [*(row["train_loss"] for row in log), log[-1]["val_loss"]]


def read_final_weights(directory):
    weights = read_weights(directory / "model.safetensors")[0]
    return torch.cat([tensor.flatten() for tensor in weights.values()])


def create_batches(clip_counts):
    def create_batch(count):
        clips = [torch.randn(length, 12) for length in torch.randint(1, 30, (count,))]
        words = [torch.randint(4, 20, (length,)).tolist() for length in torch.randint(9, (count,))]
        return Batch.of(clips, [[1, *ids, 2] for ids in words])

    torch.manual_seed(0)
    return list(map(create_batch, clip_counts))


@pytest.mark.parametrize("mixup_alpha", [0, 0.4])
def test_pack_batches_keeps_loss_and_gradients_of_separate_batches(mixup_alpha):
    batches = create_batches([7, 7, 1, 4])
    network = Network(Architecture(16, 2, 2, 16, 0, 0), 12, 20)
    torch.manual_seed(1)
    options = {"mixup_alpha": mixup_alpha, "spec_augment": True}
    expected = sum(loss_sum(network, batch, smoothing=0.2, **options) for batch in batches)
    torch.manual_seed(1)
    packed = pack_batches(batches, **options, round_for=torch.device("cuda"))
    assert len(packed.frames) > packed.frame_lengths.sum()
    assert len(packed.targets) > packed.target_counts.sum()
    actual = loss_sum(network, packed, smoothing=0.2)
    results = [
        (loss, torch.autograd.grad(loss, network.parameters())) for loss in (actual, expected)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_pack_batches_gives_few_shapes_for_clotho():
    torch.manual_seed(0)
    shapes = set()
    for _ in range(40):
        lengths, counts = torch.randint(47, 95, (512,)), torch.randint(9, 17, (512, 1))
        batch = Batch(torch.empty(int(lengths.sum()), 0), lengths, (torch.arange(22) <= counts) * 5)
        packed = pack_batches([batch], 0.4, round_for=torch.device("cuda"))
        shapes.add((packed.frame_size, packed.mixed_size, packed.token_size))
    assert len(shapes) <= 8


def test_train_on_accelerator_matches_cpu(train_run, accelerator):
    expected = read_losses(train_run("cpu", "cpu", **NO_DROPOUT))
    for precision, tolerance in ("float32", 1e-3), ("bfloat16", 1e-2):
        run = train_run(precision, accelerator, precision=precision, **NO_DROPOUT)
        assert read_losses(run) == pytest.approx(expected, rel=tolerance)


def test_train_takes_auto_precision_from_device_or_resumed_run(train_run, accelerator):
    def get_precision(name, device, **settings):
        run = RunFolder.open(train_run(name, device, epochs=1, **settings))
        return run.settings["optimizer"]["precision"]

    has_bfloat16 = accelerator.type == "cuda" and torch.cuda.is_bf16_supported(False)
    assert get_precision("new", accelerator) == ("bfloat16" if has_bfloat16 else "float32")
    assert get_precision("cpu", "cpu") == get_precision("cpu", accelerator) == "float32"
    assert get_precision("set", "cpu", precision="tf32") == get_precision("set", "cpu") == "tf32"


def test_train_with_graphs_matches_eager_run(train_run, accelerator, monkeypatch):
    """The learning rate, the mixup weights and the number of tokens change between replays."""
    settings = {"epochs": 4, "validate_every": 4, "precision": "tf32"}
    monkeypatch.setenv("AAC_DATASETS_CUDA_GRAPHS", "0")
    expected = read_losses(train_run("eager", accelerator, **settings))
    monkeypatch.setenv("AAC_DATASETS_CUDA_GRAPHS", "1")
    monkeypatch.setenv("AAC_DATASETS_CHECK_DEVICE", "0")  # which must not change the result either
    loss = CaptionerModule.loss
    with mock.patch.object(CaptionerModule, "loss", autospec=True, side_effect=loss) as spy:
        actual = read_losses(train_run("graphs", accelerator, **settings))
    assert actual == pytest.approx(expected, rel=1e-4)
    assert spy.call_count == 4  # of 8 updates; each of two shapes runs eagerly, then is captured


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_graphed_search_follows_the_weights(train_run, accelerator, monkeypatch, precision):
    """Every epoch's captions equal those of the eager search."""
    start_search, captions = EvaluationSet.start_graphed_search, []

    def compare_with_eager_search(evaluation_set):
        if len(captions) == 3:  # the model may have converged, so force other captions
            evaluation_set._model.network.decoder.classifier.bias[EOS] += 100
        wait_for_captions = start_search(evaluation_set)
        with torch.autocast(accelerator.type, torch.bfloat16, precision == "bfloat16"):
            captions.append(evaluation_set.generate_captions())
        assert wait_for_captions() == captions[-1]
        return lambda: captions[-1]

    monkeypatch.setenv("AAC_DATASETS_CUDA_GRAPHS", "1")
    monkeypatch.setenv("AAC_DATASETS_CHECK_DEVICE", "0")
    monkeypatch.setattr(EvaluationSet, "start_graphed_search", compare_with_eager_search)
    settings = {"epochs": 4, "validate_every": 1, "learning_rate": 0.03, "weight_decay": 0}
    train_run("run", accelerator, precision=precision, min_tokens=1, max_tokens=5, **settings)
    assert len(captions) == 4
    assert captions[2] != captions[3]


@pytest.mark.parametrize("method_name", ["loss", "validate"])
def test_train_releases_graphs_when_out_of_memory(train_run, accelerator, monkeypatch, method_name):
    settings = {"accumulation": 1, "batch_size": 8, "validate_every": 1, "precision": "float32"}
    monkeypatch.setenv("AAC_DATASETS_CHECK_DEVICE", "0")
    monkeypatch.setenv("AAC_DATASETS_CUDA_GRAPHS", "0")
    expected = read_losses(train_run("eager", accelerator, **settings))
    monkeypatch.setenv("AAC_DATASETS_CUDA_GRAPHS", "1")
    method, call_numbers = getattr(CaptionerModule, method_name), itertools.count(1)

    def fail_second_call(*arguments):
        result = method(*arguments)
        if next(call_numbers) == 2:
            raise torch.OutOfMemoryError("out of memory")
        return result

    monkeypatch.setattr(CaptionerModule, method_name, fail_second_call)
    actual = read_losses(train_run("graphs", accelerator, **settings))
    assert actual == pytest.approx(expected, rel=1e-4)


def test_update_of_eight_batches_is_one_pass(train_run, emulated_device, monkeypatch):
    run_update, counts = _Trainer._run_update, []

    def count_update(trainer, update):
        with count_operations() as update_counts:
            run_update(trainer, update)
        counts.append(update_counts)
        if len(counts) % 2 == 0:  # the first update also creates the optimizer's state
            raise KeyboardInterrupt

    monkeypatch.setattr(_Trainer, "_run_update", count_update)
    monkeypatch.setenv("AAC_DATASETS_CHECK_DEVICE", "0")
    settings = {"batch_size": 2, "accumulation": 8, "layers": 6, "spec_augment": False}
    with pytest.raises(KeyboardInterrupt):
        train_run("run", emulated_device, **settings)
    # Separate passes of this depth take 710 kernels and 18 copies for each batch.
    assert counts[1].kernels <= 8 * 710 / 4
    assert counts[1].copies <= 18
    assert counts[1].synchronizations == 0


@contextmanager
def limit_pass(max_clips, interrupt_at=None):
    """Run out of memory after a forward pass of over `max_clips`. Yield the successful sizes."""
    loss, sizes = CaptionerModule.loss, []

    def compute_loss(module, batch):
        result = loss(module, batch)
        if len(batch.frame_lengths) > max_clips:
            raise torch.OutOfMemoryError("out of memory")
        if len(sizes) == interrupt_at:
            raise KeyboardInterrupt
        sizes.append(len(batch.frame_lengths))
        return result

    with mock.patch.object(CaptionerModule, "loss", compute_loss):
        yield sizes


def test_train_splits_pass_and_resumes_exactly(train_run, emulated_device, monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_CHECK_DEVICE", "0")
    with limit_pass(6) as sizes:
        expected = read_final_weights(train_run("whole", emulated_device, epochs=2))
    assert sizes == [6, 6, 4] * 2
    with limit_pass(6, interrupt_at=4), pytest.raises(KeyboardInterrupt):
        train_run("resumed", emulated_device, epochs=2)
    with limit_pass(100) as sizes:  # the memory has been freed in the meantime
        actual = read_final_weights(train_run("resumed", emulated_device, epochs=2))
    assert sizes == [6, 6, 4]
    assert torch.equal(actual, expected)


def test_train_stops_on_wrong_backward_pass(train_run, emulated_device, tmp_path):
    with (
        corrupt_operator(torch.ops.aten.native_layer_norm_backward),
        pytest.raises(DeviceMismatchError, match="training"),
    ):
        train_run("run", emulated_device)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_caption_on_accelerator_matches_cpu(train_options, accelerator):
    run = train("run", **train_options, settings=TINY_SETTINGS, device="cpu").folder
    files = ["test-0.wav", "test-1.wav"]
    expected = Captioner.load(run, device="cpu").caption(files)
    assert Captioner.load(run, device=accelerator).caption(files) == expected
    if accelerator.type != "cuda":
        with (
            corrupt_operator(torch.ops.aten.native_layer_norm),
            pytest.raises(DeviceMismatchError, match="captioning"),
        ):
            Captioner.load(run, device=accelerator).caption(files)


def test_embed_stops_on_wrong_operator_before_writing(emulated_device, tmp_path):
    table = write_clips(tmp_path / "clips.csv", 2)
    with (
        corrupt_operator(torch.ops.aten._fft_r2c),
        pytest.raises(DeviceMismatchError, match="embedding"),
    ):
        embed(table, out=tmp_path / "cache", encoder="logmel", device=emulated_device)
    assert not list((tmp_path / "cache").rglob("*.h5"))
