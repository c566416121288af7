"""The model and its decoding, against transformers' forward pass and search."""

import numpy as np
import pytest
import soundfile
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from aac_datasets.base.tables import write_csv
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.nn.decoding import TokenSearch, run_beam_search
from aac_datasets.speech.transcription import Transcriber, evaluate, read_speech, word_error_rate
from aac_datasets.speech.transcription.data import (
    AudioClip,
)
from aac_datasets.speech.transcription.decoding import CachedDecoder, WhisperGenerator
from aac_datasets.speech.transcription.model import PretrainedWhisper
from tests.support.emulated_device import count_operations


@pytest.fixture
def models(whisper_directory):
    """A `PretrainedWhisper` and a transformers model with the same weights and nonzero biases."""
    whisper, reference = (
        PretrainedWhisper(str(whisper_directory)),
        WhisperForConditionalGeneration.from_pretrained(whisper_directory),
    )
    torch.manual_seed(1)
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    whisper.model.load_state_dict(reference.state_dict())
    return whisper, reference


@pytest.mark.parametrize("length", [5, 30])  # below and above the head dimension
def test_cached_decoder_matches_logits_and_gradients(models, length):
    whisper, reference = models
    features, tokens = torch.randn(3, 80, 200), torch.randint(256, (3, length))
    lengths = [length, 2, length - 1]
    is_text = torch.arange(length) < torch.tensor(lengths)[:, None]
    states = CachedDecoder(whisper.decoder, whisper.encode(features), lengths).decode(tokens)
    actual = whisper.compute_logits(states[is_text])
    expected = reference(features, decoder_input_ids=tokens).logits[is_text]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for logits in (actual, expected):
        logits.square().mean().backward()
    for parameter, reference_parameter in zip(
        whisper.model.parameters(), reference.parameters(), strict=True
    ):
        torch.testing.assert_close(parameter.grad, reference_parameter.grad, atol=1e-5, rtol=1e-3)


def test_encode_checkpoints_batch_above_activation_budget(models, monkeypatch):
    whisper, features = models[0], torch.randn(9, 80, 200)

    def compute_gradients_and_saved_bytes():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            states = whisper.encode(features)
        trained = [p for p in whisper.encoder.parameters() if p.requires_grad]
        loss = (states * torch.arange(len(states))[:, None, None]).sin().mean()
        return torch.autograd.grad(loss, trained), sum(t.nbytes for t in saved)

    expected, expected_bytes = compute_gradients_and_saved_bytes()
    monkeypatch.setattr("aac_datasets.backends.workload._CPU_ACTIVATION_BYTES", 400_000)
    chunked, chunked_bytes = compute_gradients_and_saved_bytes()
    torch.testing.assert_close(chunked, expected, atol=1e-5, rtol=1e-3)
    assert chunked_bytes < expected_bytes / 2


@torch.no_grad()
def test_generate_matches_uncached_beam_search(models):
    whisper, reference = models
    whisper.decoder.embed_tokens.weight[
        whisper.eos_id
    ] *= -3  # so that beams end at different steps
    reference.load_state_dict(whisper.model.state_dict())
    audio, prompt, expected = 3 * torch.randn(8, 100, 32), whisper.build_prompt("fr"), []
    for clip in audio:
        history = torch.tensor([prompt[:-1]])

        def step(rows, clip=clip):
            nonlocal history
            history = torch.cat([history[rows.parent_indices], rows.tokens[:, None]], 1)
            encoded = (clip.expand(len(history), -1, -1),)
            logits = reference(encoder_outputs=encoded, decoder_input_ids=history).logits[:, -1]
            logits[:, whisper.eos_id + (history.shape[1] > len(prompt)) :] = -torch.inf
            return logits

        hypotheses = run_beam_search(
            step, torch.tensor(prompt[-1:]), TokenSearch(4, 0, 36, "none"), whisper.eos_id
        )[0]
        expected.append(hypotheses)
    assert len({len(each.tokens) for hypotheses in expected for each in hypotheses}) > 3
    texts = WhisperGenerator(whisper, audio).generate(["fr"] * 8, [2.0] * 8, beam_size=4)
    assert texts == [whisper.detokenize(hypotheses[0].tokens) for hypotheses in expected]


@torch.no_grad()
def test_generate_of_20_steps_stays_on_device(models, emulated_device):
    whisper, audio = models[0], 3 * torch.randn(2, 100, 32)
    arguments = ["fr"] * 2, [0.0, 0.1], 3  # at most 16 and 19 tokens, then the end token
    expected = WhisperGenerator(whisper, audio).generate(*arguments)
    whisper.model.to(emulated_device)
    generator = WhisperGenerator(whisper, audio.to(emulated_device))
    with count_operations() as counts:
        assert generator.generate(*arguments) == expected
    assert sum("topk" in operator for _, operator, _ in counts.calls) == 2 * 20
    assert counts.synchronizations <= 8
    assert counts.copies <= 20


def test_tokenize_keeps_special_token_text_literal(models):
    whisper, _ = models
    [tokens] = whisper.tokenize(["a <|endoftext|> é"])
    assert whisper.detokenize(tokens) == "a <|endoftext|> é"


@pytest.fixture
def whisper_tiny(hub_model):
    return hub_model("openai/whisper-tiny")


def test_transcribe_matches_transformers_on_real_speech(whisper_tiny, shared):
    path = read_speech("librispeech:test-clean", root=shared / "data/librispeech").get_audio_path(1)
    directory = resolve_model_directory(whisper_tiny)
    processor = WhisperProcessor.from_pretrained(directory)
    inputs = processor(soundfile.read(path)[0], sampling_rate=16_000, return_tensors="pt")
    tokens = WhisperForConditionalGeneration.from_pretrained(directory).generate(**inputs)
    expected = processor.decode(tokens[0], skip_special_tokens=True).strip()
    assert "belly" in expected
    assert Transcriber.load(whisper_tiny, beam=1, device="cpu").transcribe(path) == expected


def test_transcribe_matches_transformers_for_greedy_and_beam_search(whisper_tiny, shared):
    """Beam search inserts words in this clip, so the benchmark tries both beam sizes."""
    path, directory = (
        shared / "data/fsdd/recordings/2_yweweler_0.wav",
        resolve_model_directory(whisper_tiny),
    )
    processor = WhisperProcessor.from_pretrained(directory)
    reference = WhisperForConditionalGeneration.from_pretrained(directory)
    inputs = processor(AudioClip(str(path)).read(), sampling_rate=16_000, return_tensors="pt")
    whisper, texts = PretrainedWhisper(whisper_tiny), []
    for beam in (1, 5):
        tokens = reference.generate(**inputs, language="en", num_beams=beam, max_new_tokens=20)
        texts.append(processor.decode(tokens[0], skip_special_tokens=True).strip())
        assert Transcriber(whisper, "en", beam).transcribe(path) == texts[-1]
    assert texts[0] != texts[1]


def test_transcribe_handles_audio_longer_than_window(whisper_tiny, shared, tmp_path):
    transcriber = Transcriber.load(whisper_tiny)
    evaluation = evaluate(transcriber, "librispeech:test-clean", root=shared / "data/librispeech")
    assert evaluation.wer < 15
    items = evaluation.utterances.items * 2
    joined = np.concatenate([item.clip.read() for item in items])
    assert len(joined) > 40 * 16_000
    soundfile.write(tmp_path / "long.flac", joined, 16_000)
    text = transcriber.transcribe(tmp_path / "long.flac")
    assert word_error_rate([" ".join(item.text for item in items)], [text]) < 15


def test_evaluate_scores_in_detected_language(whisper_tiny, shared, tmp_path):
    path = min((shared / "data/emodb").rglob("15a01Nb.flac"))
    write_csv(tmp_path / "list.csv", ("file_name", "text"), [(path, "Der Lappen von 1851")])
    evaluation = evaluate(whisper_tiny, tmp_path / "list.csv")
    assert evaluation.to_dict()["words"] == 4  # English would spell the year in three
    [text] = evaluation.transcriptions
    assert word_error_rate(["Der Lappen liegt auf dem Eisschrank"], [text], "de") <= 50
