"""The emotion model, its fast path and its metrics."""

import copy

import numpy as np
import pytest
import torch

from aac_datasets.speech.emotion.alignment import (
    AlignedFeatures,
)
from aac_datasets.speech.emotion.feature_spec import parse_feature
from aac_datasets.speech.emotion.model import (
    EmotionModel,
    compute_ccc,
    compute_local_attention,
    compute_metrics,
)
from aac_datasets.training.trainer import fork_seeded_rng
from tests.speech.emotion.dense import to_dense

FEATURES = ["logmel+tfidf", "outer:logmel+tfidf", "coattention:logmel+tfidf"]


def create_model(feature, head, step_count=70, ratings=(-1, 1)):
    rng = np.random.default_rng(0)
    features = [
        AlignedFeatures(rng.normal(-40, 9, (step_count, 6)).astype("f"), np.arange(step_count)),
        AlignedFeatures(rng.normal(5, 1, (9, 4)).astype("f"), rng.integers(-1, 9, step_count)),
    ]
    with fork_seeded_rng(0):
        model = EmotionModel(parse_feature(feature), [6, 4], head)
        torch.nn.init.normal_(model.output.weight, std=0.2)
    model.fit_statistics([features], [np.array(ratings, float)])
    return model, features


def get_output_and_gradients(model, prediction):
    loss = (prediction.cpu() * torch.arange(len(prediction)).cos()).sum()
    return [t.cpu() for t in (prediction, *torch.autograd.grad(loss, list(model.parameters())))]


@pytest.mark.parametrize("step_count", [1, 70])
@pytest.mark.parametrize("head", ["linear", "gru8"])
@pytest.mark.parametrize("feature", FEATURES)
def test_forward_fast_matches_forward(feature, head, step_count):
    model, features = create_model(feature, head)
    features = [AlignedFeatures(each.vectors, each.indices[:step_count]) for each in features]
    dense = model.fusion(features)
    plain = torch.tanh(model.output(model.gru(dense)[0] if model.gru else dense))[:, 0]
    torch.testing.assert_close(model(features), plain)
    torch.testing.assert_close(
        get_output_and_gradients(model, model.forward_fast(features)),
        get_output_and_gradients(model, plain),
        atol=1e-4,
        rtol=1e-4,
    )


def test_input_normalizer_centers_audio_only():
    model, (audio, text) = create_model("logmel+tfidf", "linear")
    audio_values, text_values = np.split(model.fusion([audio, text]).numpy(), [6], 1)
    expected = (audio.vectors - audio.vectors.mean(0)) / audio.vectors.std(0)
    np.testing.assert_allclose(audio_values, expected, atol=1e-5)
    np.testing.assert_allclose(
        text_values, to_dense(text) / (text.vectors**2).mean(0) ** 0.5, atol=1e-5
    )


def test_model_scales_output_to_rating_range():
    model, features = create_model("logmel+tfidf", "linear", ratings=(1, np.nan, 9))
    model.output.weight.data *= 1000
    assert [bound.item() for bound in model(features).aminmax()] == [1, 9]


@pytest.mark.parametrize("step_count", [1, 5, 23])
def test_local_attention_matches_masked_attention(step_count):
    queries, values = torch.randn(2, step_count, 4, generator=torch.Generator().manual_seed(0))
    is_near = (torch.arange(step_count)[:, None] - torch.arange(step_count)).abs() <= 5
    expected = torch.nn.functional.scaled_dot_product_attention(queries, values, values, is_near)
    torch.testing.assert_close(compute_local_attention(queries, values, 5), expected)


@pytest.mark.parametrize("feature", FEATURES)
def test_model_on_accelerator_matches_cpu(feature, accelerator):
    model, features = create_model(feature, "gru8")
    on_gpu = copy.deepcopy(model).to(accelerator)
    torch.testing.assert_close(
        get_output_and_gradients(on_gpu, on_gpu.forward_fast(features)),
        get_output_and_gradients(model, model.forward_fast(features)),
        atol=2e-2,
        rtol=2e-2,
    )


def test_model_state_dict_has_stored_keys():
    model, _ = create_model("coattention:logmel+tfidf", "gru8")
    keys = {key for key in model.state_dict() if not key.startswith(("gru.", "output."))}
    names = ["inputs.{}.centre", "inputs.{}.scale", "maps.{}.weight", "maps.{}.bias"]
    fusion_keys = {f"fusion.{name.format(index)}" for name in names for index in (0, 1)}
    assert keys == {"middle", "reach", "fusion.affinity", *fusion_keys}


@pytest.mark.parametrize(
    ("x", "y", "ccc", "rmse"),
    [
        # Variances 5/4 and 5/4, covariance 5/4, means 1 apart: (5/2) / (7/2).
        ([1, 2, 3, 4], [2, 3, 4, 5], 5 / 7, 1),
        # Variances 2/3 and 8/3, covariance 4/3, means 2 apart: (8/3) / (22/3).
        ([1, 2, 3], [2, 4, 6], 4 / 11, (14 / 3) ** 0.5),
        ([1, 2, 3], [3, 2, 1], -1, (8 / 3) ** 0.5),
        ([1, 2, 3], [1, 2, 3], 1, 0),
        ([2, 2, 2], [2, 2, 2], 0, 0),
    ],
)
def test_compute_metrics_matches_worked_examples(x, y, ccc, rmse):
    scores = compute_metrics(torch.tensor(x), torch.tensor(y))
    assert scores == pytest.approx({"ccc": ccc, "rmse": rmse})


def test_compute_ccc_matches_squared_error_form():
    """CCC = 1 - MSE / (the MSE expected if x and y were independent)."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = 0.5 * x + rng.normal(0.3, 1, 300)
    expected = 1 - np.mean((x - y) ** 2) / np.mean((x[:, None] - y) ** 2)
    assert compute_ccc(torch.tensor(x), torch.tensor(y)).item() == pytest.approx(expected)


def test_compute_ccc_has_finite_gradient_for_constant_inputs():
    prediction = torch.zeros(5, requires_grad=True)
    compute_ccc(prediction, torch.zeros(5)).backward()
    assert not prediction.grad.any()
