from dataclasses import replace
from pathlib import Path

import pytest
import torch

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.table import build_clip_columns
from aac_datasets.encoders import load_encoder, reload_encoder
from aac_datasets.encoders.clap import ClapTextEncoder, pool_joint_vectors
from aac_datasets.encoders.hub import get_training_data
from aac_datasets.encoders.pretraining import check_pretraining_overlap
from tests.encoders.helpers import assert_close, generate_clips
from tests.support.hub_encoders import write_ast, write_clap, write_speech_model
from tests.support.speech_corpus import write_whisper

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


def run_transformers(directory, clips, method="__call__"):
    """Encode each clip separately, with transformers alone."""
    model = transformers.AutoModel.from_pretrained(directory)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(directory)
    inputs = (extractor(x.numpy(), sampling_rate=rate, return_tensors="pt") for x, rate in clips)
    with torch.no_grad():
        return [getattr(model, method)(**features) for features in inputs]


@pytest.fixture(scope="module")
def clap(tmp_path_factory):
    return write_clap(tmp_path_factory.mktemp("clap"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Hubert", {}),
        ("Hubert", {"conv_pos_batch_norm": True, "feat_proj_layer_norm": False}),
        ("WavLM", {}),
        ("WavLM", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
    ],
)
def test_speech_encoder_matches_transformers_in_mixed_batch(family, settings, tmp_path):
    encoder = load_encoder(f"hf:{write_speech_model(tmp_path, family, **settings)}")
    clips = generate_clips(16_000, 400, 15_000, 16_000, 719, rate=16_000)
    expected = [output.last_hidden_state[0] for output in run_transformers(tmp_path, clips)]
    assert_close(encoder.embed_batch(clips), expected, 1e-4)
    assert encoder.identity.architecture == family.lower()


def test_ast_matches_transformers_in_mixed_batch_and_windows(tmp_path):
    encoder = load_encoder(f"hf:{write_ast(tmp_path)}")
    encoder.batch_runner.max_batch_cost *= 4
    short, full, (long, rate) = generate_clips(5000, 160_000, 170_000, rate=16_000)
    windows = [short, full, *((window, rate) for window in long.split(161_600))]
    expected = [
        output.last_hidden_state[0, 2:].view(12, 101, 8).mean(0)[:count]
        for output, count in zip(run_transformers(tmp_path, windows), (4, 100, 101, 6), strict=True)
    ]
    actual = encoder.embed_batch([short, full, (long, rate)])
    assert_close(actual, [*expected[:2], torch.cat(expected[2:])], 1e-3)
    assert encoder.frame_seconds == 0.1


@pytest.mark.parametrize("is_fused", [False, True])
def test_clap_matches_transformers_in_mixed_batch_and_windows(is_fused, clap, tmp_path):
    directory = write_clap(tmp_path, is_fused) if is_fused else clap
    short, (long, rate) = generate_clips(100_000, 600_000, rate=48_000)
    windows = [short, *((window, rate) for window in long.split(480_000))]
    outputs = run_transformers(directory, windows, "get_audio_features")
    frames = [output.last_hidden_state[0].mean(1).T for output in outputs]
    encoder, joint = (load_encoder(f"hf:{directory}{option}") for option in ("", ",frames=joint"))
    encoder.batch_runner.max_batch_cost *= 4
    expected = [frames[0][:7], torch.cat([frames[1], frames[2][:8]])]
    assert_close(encoder.embed_batch([short, (long, rate)]), expected, 1e-3)
    vectors = [output.pooler_output[0] for output in outputs]
    mean = torch.nn.functional.normalize(4 * vectors[1] + vectors[2], dim=0)
    actual = [pool_joint_vectors(each) for each in joint.embed_batch([short, (long, rate)])]
    assert_close(actual, [vectors[0], mean], 1e-4)
    assert reload_encoder(joint.identity).identity == joint.identity != encoder.identity


def test_clap_text_encoder_matches_transformers(clap, tmp_path):
    texts = ["rain falls on a roof", "a dog", ""]
    model = transformers.AutoModel.from_pretrained(clap)
    tokenizer = transformers.AutoTokenizer.from_pretrained(clap)
    outputs = (model.get_text_features(**tokenizer(text, return_tensors="pt")) for text in texts)
    actual = ClapTextEncoder(str(clap)).embed_texts([*texts, "long " * 200])
    assert_close(actual[:3], torch.cat([output.pooler_output.detach() for output in outputs]), 1e-5)
    model.save_pretrained(tmp_path)
    with pytest.raises(DataError, match="no tokenizer"):
        ClapTextEncoder(str(tmp_path))


def test_whisper_window_option_shortens_the_padding(tmp_path):
    write_whisper(tmp_path)
    encoder, (clip,) = load_encoder(f"hf:{tmp_path},window=1"), generate_clips(20_000, rate=16_000)
    assert (encoder.padded_samples, len(encoder.embed(*clip))) == (16_000, 63)
    assert reload_encoder(encoder.identity).identity != load_encoder(f"hf:{tmp_path}").identity
    for option, message in {"window=3": "model's 2 s", "frames=joint": "is for CLAP"}.items():
        with pytest.raises(UsageError, match=message):
            load_encoder(f"hf:{tmp_path},{option}")


@pytest.mark.parametrize(
    ("model_id", "expected"),
    [
        ("laion/clap-htsat-unfused", [True, True]),
        ("laion/larger_clap_general", [True, True]),
        ("mit/ast-finetuned-audioset-10-10-0.4593", [True, None]),
        ("facebook/hubert-large-ls960-ft", [False, None]),
        ("microsoft/wavlm-large", [None, None]),
    ],
)
def test_check_pretraining_overlap_follows_the_hub_label(model_id, expected):
    identity = replace(load_encoder("logmel").identity, training_data=get_training_data(model_id))
    for (corpus, subset), has_seen in zip(
        [("audiocaps", "test"), ("clotho", "eval")], expected, strict=True
    ):
        columns = build_clip_columns(corpus, subset, "", ["clip.wav"])
        overlap = check_pretraining_overlap(identity, ClipTable(corpus, "", Path(), (columns,)))
        assert overlap.has_seen is has_seen
        assert bool(overlap.caveats) == (has_seen or (has_seen is None and corpus == "audiocaps"))
