"""Candidates, ensembles and reranking, through `Captioner` and the `caption` command."""

import csv
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import torch

from aac_datasets.base.errors import UsageError
from aac_datasets.captioner import Batch, Captioner, export_model
from aac_datasets.captioner.trainer import train
from aac_datasets.captioner.vocabulary import EOS
from aac_datasets.encoders import Encoder, load_encoder
from aac_datasets.metrics import read_candidates
from tests.support.caption_corpus import TINY_SETTINGS, write_clips
from tests.support.captioner import WORDS, write_run

CLIPS = [f"clips-{index}.wav" for index in range(3)]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Three clips, and two runs under `seeds`."""
    monkeypatch.chdir(tmp_path)
    write_clips(tmp_path / "clips.csv", len(CLIPS))
    for seed in range(2):
        write_run(Path(f"seeds/seed-{seed}"), load_encoder("logmel").identity, seed=seed)


def load_captioner(name="seeds/seed-0", similarity=None, device="cpu", **search):
    return Captioner.load(name, search=search, similarity=similarity, device=device)


def get_texts(results):
    return [[candidate.text for candidate in candidates] for candidates in results]


def test_generate_candidates_widens_beam_to_count():
    results = load_captioner().generate_candidates(CLIPS, num_candidates=5)
    best_two = load_captioner(beam=5).generate_candidates(CLIPS, num_candidates=2)
    assert [texts[:2] for texts in get_texts(results)] == get_texts(best_two)
    for candidates in results:
        scores = [candidate.score for candidate in candidates]
        assert len(scores) == 5
        assert scores == sorted(scores, reverse=True)
    single = load_captioner().generate_candidates(CLIPS[1], num_candidates=2)
    assert get_texts([single]) == [
        get_texts(load_captioner().generate_candidates(CLIPS, num_candidates=3))[1][:2]
    ]


def test_generate_candidates_gives_distinct_beam_captions():
    captioner = load_captioner(min_tokens=0, max_tokens=2)
    texts = get_texts([captioner.generate_candidates(CLIPS[0], num_candidates=64)])[0]
    assert len(texts) == len(set(texts)) == 64


def test_sample_has_at_least_min_tokens_words():
    captioner = load_captioner(decoding="sample", temperature=100, min_tokens=3, max_tokens=3)
    candidates = captioner.generate_candidates(CLIPS[0], num_candidates=32)
    assert {len(candidate.text.split()) for candidate in candidates} == {3}


@pytest.mark.parametrize("decoding", ["sample", "rerank"])
def test_caption_is_same_alone_in_batch_and_on_accelerator(decoding, accelerator):
    captioner = load_captioner("seeds", decoding=decoding, temperature=1.5)
    expected = captioner.caption(CLIPS)
    assert [captioner.caption(clip) for clip in CLIPS] == expected
    frames = [captioner.encoder.embed(*load_samples(clip)) for clip in CLIPS]
    on_device = load_captioner("seeds", device=accelerator, decoding=decoding, temperature=1.5)
    assert on_device.caption_embeddings(frames) == expected


def load_samples(path):
    samples, sample_rate = soundfile.read(path, dtype="float32")
    return torch.from_numpy(samples), sample_rate


@torch.no_grad()
def compute_probabilities(model, frames, words):
    """Return the next-token distribution after each prefix of `words`, by token."""
    ids = [model.get_start_id(), *model.vocabulary.encode(" ".join(words)), EOS]
    rows = model.network(Batch.of([frames], [ids])).softmax(1).tolist()
    return [dict(zip(model.vocabulary.tokens, row, strict=True)) for row in rows]


@pytest.mark.parametrize("words", [WORDS, "thunder loud rain a bell cat"])
def test_ensemble_averages_probabilities_over_union_of_vocabularies(words):
    write_run(Path("other"), load_encoder("logmel").identity, ("plain",), seed=5, words=words)
    captioner = load_captioner(
        ["seeds/seed-0", "other"], ban="none", min_tokens=0, max_tokens=2, beam=64
    )
    assert captioner.tasks == ("plain",)
    frames = captioner.encoder.embed(*load_samples(CLIPS[0]))
    candidates = captioner.generate_candidates(CLIPS[0], num_candidates=64)
    pairs = [candidate for candidate in candidates if len(candidate.text.split()) == 2]
    assert pairs
    for candidate in pairs:
        pair = candidate.text.split()
        members = [compute_probabilities(model, frames, pair) for model in captioner.models]
        means = [sum(rows[i].get(word, 0) for rows in members) / 2 for i, word in enumerate(pair)]
        assert candidate.score == pytest.approx(sum(map(math.log, means)) / 2, abs=1e-4)


def test_ensemble_of_seed_directory_equals_repeated_model(cli):
    def run_caption(*models):
        options = [word for model in models for word in ("--model", model)]
        return cli("caption", "clips.csv", "--num-candidates", 2, *options).stdout

    assert run_caption("seeds") == run_caption("seeds/seed-0", "seeds/seed-1")
    assert run_caption("seeds") != run_caption("seeds/seed-0")


def test_ensemble_rejects_incompatible_members():
    identity = load_encoder("logmel").identity
    write_run(Path("narrow"), replace(identity, name="narrow", dim=4))
    write_run(Path("wordy"), identity, ("wordy", "plain"))
    shutil.copytree("seeds", "sweep/rate=1")
    shutil.copytree("seeds", "sweep/rate=2")
    for names, message in [
        (["seeds", "narrow"], "need one encoder.*narrow has narrow"),
        (["seeds", "wordy"], "different default tasks.*Give a task: plain, wordy"),
        ("sweep", "2 configurations.*sweep.rate=1"),
        ([], "empty"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_captioner(names).caption(CLIPS[0])
    assert load_captioner(["seeds", "wordy"]).caption(CLIPS[0], task="plain")


class LengthEncoder(Encoder):
    sample_rate, frame_samples = 32_000, 3200

    def __init__(self):
        super().__init__("length", 1, training_data="none", device=torch.device("cpu"))

    def encode(self, waveforms):
        return [torch.ones(len(waveform) // self.frame_samples, 1) for waveform in waveforms]


class AngleModel:
    """A `DualEncoder` whose similarity is cos(frame count - word count)."""

    def __init__(self, encoder):
        self.encoder, self.encoder_identity = encoder, encoder.identity

    def embed_frames(self, clips):
        return self._embed_counts([len(frames) for frames in clips])

    def embed_texts(self, texts):
        return self._embed_counts([len(text.split()) for text in texts])

    def _embed_counts(self, counts):
        angles = torch.tensor(counts)
        return torch.stack([angles.cos(), angles.sin()], 1)


@pytest.mark.parametrize("create_encoder", [LengthEncoder, lambda: load_encoder("logmel")])
def test_rerank_scores_each_clip_with_frames_of_similarity_model(create_encoder):
    encoder = create_encoder()
    captioner = load_captioner(
        similarity=AngleModel(encoder), similarity_weight=1000, temperature=3
    )
    Path("broken.wav").write_bytes(b"RIFF")
    errors = []
    results = captioner.generate_clip_candidates(
        "broken.wav", *CLIPS, num_candidates=6, on_error=errors.append
    )
    assert [result.file_name for result in results] == CLIPS
    assert "broken.wav" in errors[0]
    for name, candidates, _, _ in results:
        frame_count = len(encoder.embed(*load_samples(name)))
        expected = [math.cos(frame_count - len(each.text.split())) for each in candidates]
        assert [each.terms["similarity"] for each in candidates] == pytest.approx(
            expected, abs=1e-5
        )
        assert expected == sorted(expected, reverse=True)
        assert len({each.text for each in candidates}) == 6
    assert len(captioner.caption_windows(CLIPS[0], 0.25)) > 1


def test_load_rejects_name_as_similarity_model():
    with pytest.raises(UsageError, match=r"Retriever\.load\('runs/retrieval'\)"):
        load_captioner(similarity="runs/retrieval")


def test_caption_embeddings_rejects_similarity_model_of_other_encoder():
    captioner = load_captioner(similarity=AngleModel(LengthEncoder()))
    with pytest.raises(UsageError, match="needs the audio"):
        captioner.caption_embeddings([torch.ones(3, captioner.model.encoder.dim)])


def test_caption_command_writes_candidates_as_text_json_and_csv(cli):
    command = "caption clips.csv --model seeds/seed-0 --decoding rerank --num-candidates 3".split()
    options = "--temperature 2 --seed 4 --set search.num_samples=9 --out out.csv --json".split()
    expected = load_captioner(
        decoding="rerank", temperature=2, sample_seed=4, num_samples=9
    ).generate_candidates(CLIPS, num_candidates=3)
    for _ in range(2):  # the second call replaces the file of the first
        records = json.loads(cli(*command, *options).stdout)
    assert [[each["caption"] for each in r["candidates"]] for r in records] == get_texts(expected)
    assert [r["caption_predicted"] for r in records] == [each[0].text for each in expected]
    assert "consensus" in records[0]["candidates"][0]
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(r["file_name"], r["rank"]) for r in rows] == [(c, n) for c in CLIPS for n in "123"]
    assert [float(r["score"]) for r in rows] == pytest.approx(
        [c.score for each in expected for c in each]
    )
    lines = cli(*command, *options[:6]).stdout.splitlines()
    assert lines[0] == f"{CLIPS[0]}\t{expected[0][0].score:.4f}\t{expected[0][0].text}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--temperature 0.5", "no effect with the decoding beam"),
        ("--decoding sample --beam 5", "--decoding beam or rerank"),
        ("--decoding sample --num-samples 5", "give --num-candidates"),
        ("--decoding rerank --set similarity_weight=2", "no effect without --similarity"),
        ("--decoding rerank --set prediction_weight=2", "no effect without a reranker"),
        ("--decoding sample --top-p 95", "from 0 to 1"),
        ("--decoding sample --temperature 0", "from 0.01 to 100"),
        ("--num-candidates 65", "from 1 to 64"),
    ],
)
def test_caption_command_rejects_invalid_decoding(options, message, cli):
    result = cli("caption", CLIPS[0], "--model", "seeds/seed-0", *options.split())
    assert result.returncode
    assert message in result.stderr


def test_train_scores_with_decoding_of_recipe_and_export_keeps_it(tmp_path):
    write_clips(tmp_path / "train.csv", 8)

    def train_run(**search):
        settings = TINY_SETTINGS | search
        result = train(
            "run", train="train.csv", val="clips.csv", encoder="logmel", settings=settings
        )
        [path] = result.predictions.values()
        return list(read_candidates(path).values())

    beam_captions = train_run()
    sampled_captions = train_run(decoding="sample", temperature=2)  # rescores the finished run
    assert sampled_captions != beam_captions
    [entry] = json.loads(Path("run/scores.json").read_text()).values()
    assert entry["search"]["decoding"] == "sample"
    assert Captioner.load("run").caption(CLIPS) == sampled_captions
    assert Captioner.load(export_model("run", "export")).caption(CLIPS) == sampled_captions
    assert load_captioner("run", decoding="beam").caption(CLIPS) == beam_captions
