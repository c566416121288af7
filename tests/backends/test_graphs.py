import pytest
import torch

from aac_datasets.backends.device import seed_device
from aac_datasets.backends.graphs import GraphedFunction
from tests.support.emulated_device import count_operations


@pytest.fixture
def graphs_enabled(monkeypatch):
    monkeypatch.setenv("AAC_DATASETS_CUDA_GRAPHS", "1")


@pytest.mark.parametrize("is_inference", [True, False])
def test_graphed_function_matches_eager_calls(accelerator, monkeypatch, is_inference):
    def run_steps(setting):
        monkeypatch.setenv("AAC_DATASETS_CUDA_GRAPHS", setting)
        total, calls, results = torch.zeros((), device=accelerator), [], []

        def step(values, options):
            calls.append(len(values))
            total.add_(values.sum() * options["scale"])
            return {"noisy": values + torch.rand_like(values), "total": total * 1}

        graphed = GraphedFunction(step, accelerator)
        for index, size in enumerate([2, 2, 3, 2, 3, 2, 3, 2]):
            seed_device(accelerator, index)
            with torch.inference_mode(is_inference):
                result = graphed(torch.arange(size) + index / 2, {"scale": 1 + index // 7})
            results.append({key: value.tolist() for key, value in result.items()})
        return results, calls

    (expected, eager_calls), (actual, graph_calls) = run_steps("0"), run_steps("1")
    assert actual == expected
    assert (len(eager_calls), graph_calls) == (8, [2, 2, 3, 3, 2])


def test_graphed_function_replays_with_constant_launches(emulated_device, graphs_enabled):
    graphed = GraphedFunction(lambda values: sum([values] * 50), emulated_device)
    for _ in range(2):
        graphed(torch.ones(2))
    with count_operations() as counts:
        result = graphed(torch.ones(2) * 2)
    assert (counts.kernels, counts.copies, counts.synchronizations) == (2, 1, 0)
    assert result.tolist() == [100, 100]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda values: values * values.sum().item(), "synchronization"),
        (lambda values: values[values > 0], "synchronization"),
        (lambda values: values + torch.ones(2).to(values.device), "copy"),
    ],
)
def test_emulated_capture_refuses_host_access(emulated_device, graphs_enabled, function, kind):
    graphed = GraphedFunction(function, emulated_device)
    graphed(torch.ones(2))
    with pytest.raises(RuntimeError, match=f"is a {kind}, which a graph cannot capture"):
        graphed(torch.ones(2))


def test_emulated_replay_keeps_captured_scalar(emulated_device, graphs_enabled):
    rates = iter([1, 2, 3])
    graphed = GraphedFunction(lambda values: values * next(rates), emulated_device)
    assert [graphed(torch.ones(1)).item() for _ in range(3)] == [1, 2, 2]


def test_graphed_function_runs_eagerly_on_cpu(graphs_enabled):
    rates = iter([1, 2, 3])
    graphed = GraphedFunction(lambda values: values * next(rates), torch.device("cpu"))
    assert [graphed(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]
