import csv
import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets.base.errors import DataError, MissingDataError, UsageError
from aac_datasets.cache import embed, ensure_embedded
from aac_datasets.captioner import Captioner, generation
from aac_datasets.captioner.embedding import compute_window_spans, embed_windows
from aac_datasets.encoders import load_encoder
from aac_datasets.metrics import evaluate, read_candidates
from aac_datasets.recipes.snapshots import save_encoder_snapshot
from aac_datasets.training.checkpoints import read_weights, write_weights
from aac_datasets.utils.collate import AdvancedCollate
from tests.support.captioner import WORDS, write_run
from tests.support.commands import start_command
from tests.support.golden import publish_checkpoint, write_convnext_checkpoint

SAMPLE_RATE = 16_000
NAMES = ["=a.wav", "b.flac", "c d.wav", "inner/é.wav"]


def make_tone(index, seconds=2.0):
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    noise = np.random.default_rng(index).normal(0, 10.0 ** -(1 + index), len(time))
    return (0.4 * np.sin(2 * np.pi * 300 * (1 + 4 * index) * time) + noise).astype(np.float32)


@pytest.fixture
def audio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "audio/inner").mkdir(parents=True)
    for index, name in enumerate(NAMES):
        soundfile.write(tmp_path / "audio" / name, make_tone(index, 2 + index / 3), SAMPLE_RATE)
    return tmp_path / "audio"


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", load_encoder("logmel").identity)


@pytest.fixture
def captioner(run):
    return Captioner.load(run.path)


@pytest.fixture
def run_caption(cli, run):
    return lambda *arguments: cli(
        "caption", *([] if "--model" in arguments else ["--model", run.path]), *arguments
    )


def parse_captions(result):
    return [row["caption_predicted"] for row in json.loads(result.stdout)]


def test_captioner_gives_same_captions_for_files_tensors_and_cache(captioner, audio, monkeypatch):
    paths = [audio / name for name in NAMES]
    individual = [captioner.caption(path) for path in paths]
    assert len(set(individual)) > 2
    assert set(" ".join(individual).split()) <= set(WORDS.split())
    samples = [soundfile.read(path)[0] for path in paths]
    stereo = torch.from_numpy(samples[2]).expand(2, -1)
    assert captioner([str(paths[0]), samples[1], stereo, paths[3], paths[0]], SAMPLE_RATE) == [
        *individual,
        individual[0],
    ]
    assert [(c.file_name, c.text) for c in captioner.caption_clips(audio)] == [
        *zip(NAMES, individual, strict=True)
    ]
    assert sorted(path.name for path in audio.parent.iterdir()) == ["audio", "run"]
    monkeypatch.setattr(generation, "_MAX_BUFFERED_VALUES", 1)
    (cached,) = ensure_embedded(audio, encoder="logmel")
    assert captioner.caption_embeddings(cached) == individual
    assert captioner.caption_embeddings([cached.read(1).numpy()]) == [individual[1]]
    assert captioner.caption([]) == []


def test_caption_command_writes_csv_and_applies_options(run_caption, captioner, audio):
    assert run_caption(audio, "--out", "out/captions.csv", "--task", "wordy").returncode == 0
    with (audio.parent / "out/captions.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    expected = captioner.caption([audio / name for name in NAMES], task="wordy")
    assert (header, rows) == (
        ["file_name", "caption_predicted"],
        [*map(list, zip(NAMES, expected, strict=True))],
    )
    assert parse_captions(run_caption(audio, "--json")) != expected
    short = parse_captions(
        run_caption(audio, "--json", "--min-tokens", 0, "--max-tokens", 1, "--beam", 1)
    )
    assert all(len(text.split()) <= 1 for text in short)
    assert (
        run_caption(audio / "b.flac").stdout == f"b.flac\t{captioner.caption(audio / 'b.flac')}\n"
    )


def test_caption_command_overwrites_references_only_with_force(run_caption, audio):
    out = audio.parent / "captions.csv"
    for references in ("file_name,caption\n", "\nfile_name,caption\n"):
        out.write_text(references)
        assert run_caption(audio, "--out", out).returncode == 2
        assert out.read_text() == references
    assert run_caption(audio, "--out", out, "--force").returncode == 0
    assert run_caption(audio / "b.flac", "--out", out).returncode == 0
    assert len(out.read_text().splitlines()) == 2


def test_caption_clips_defaults_to_known_clip_task(captioner, audio):
    csv_path = audio / "styles.csv"
    files = [audio / name for name in NAMES]
    by_task = {task: captioner.caption(files, task=task) for task in ("plain", "wordy")}
    assert by_task["plain"] != by_task["wordy"]
    for tasks, expected in {"wordy": "wordy", "other": "plain", "wordy plain": "plain"}.items():
        rows = (f"{name},{task} words,{task}\n" for name in NAMES for task in tasks.split())
        csv_path.write_text("file_name,caption,task\n" + "".join(rows))
        for window in (None, 60):
            results = captioner.caption_clips(csv_path, window=window)
            assert [clip.text for clip in results] == by_task[expected]
        assert [c.text for c in captioner.caption_clips(csv_path, task="plain")] == by_task["plain"]


def test_caption_clips_deduplicates_files_and_disambiguates_names(captioner, audio):
    duplicate = shutil.copy(audio / "=a.wav", audio / "inner/b.flac")
    results = captioner.caption_clips(audio / "b.flac", duplicate, "audio/b.flac", "audio/c d.wav")
    assert [c.file_name for c in results] == [str(audio / "b.flac"), str(duplicate), "c d.wav"]


def test_caption_command_uses_cache_for_deleted_but_not_modified_audio(run_caption, audio):
    csv_path = audio / "list.csv"
    csv_path.write_text("file_name\n" + "\n".join(NAMES), encoding="utf-8")
    before = parse_captions(run_caption(csv_path, "--json"))
    embed(csv_path, encoder="logmel")
    (audio / NAMES[0]).unlink()
    shutil.copy(audio / NAMES[3], audio / NAMES[2])
    assert before[2] != before[3]
    assert parse_captions(run_caption(csv_path, "--json")) == [*before[:2], before[3], before[3]]


def test_caption_command_reports_and_skips_unreadable_file(run_caption, captioner, audio):
    (audio / "b.flac").write_bytes((audio / "b.flac").read_bytes()[:3000])
    for options in ([], ["--window", 60]):
        result = run_caption(audio, "--json", *options)
        assert (result.returncode, len(parse_captions(result))) == (1, 3)
        assert "b.flac is truncated" in result.stderr
    with pytest.raises(DataError, match=r"b\.flac is truncated"):
        captioner.caption_clips(audio)


@pytest.mark.parametrize(
    ("duration", "ends"), [(0.1, [0.1]), (20, [10, 20]), (20.9, [10, 20.9]), (21, [10, 20, 21])]
)
def test_compute_window_spans_merges_short_remainder(duration, ends):
    assert compute_window_spans(duration, 10) == list(zip([0, *ends], ends, strict=False))


def test_caption_windows_equals_captions_of_excerpts(run_caption, captioner, audio):
    parts = [make_tone(0), make_tone(3), make_tone(1, 1.5)]
    soundfile.write("=long.wav", np.concatenate(parts), SAMPLE_RATE, "FLOAT")
    expected = list(zip(captioner.caption(parts, SAMPLE_RATE), [0, 2, 4], [2, 4, 5.5], strict=True))
    assert len({text for text, *_ in expected}) == 3
    assert [
        c[1:] for c in captioner.caption_windows(np.concatenate(parts), 2, SAMPLE_RATE)
    ] == expected
    assert [c[1:] for c in captioner.caption_windows("=long.wav", 2)] == expected
    assert run_caption("=long.wav", "--window", 2, "--out", "windows.csv").returncode == 0
    lines = (audio.parent / "windows.csv").read_text().splitlines()
    assert lines[0] == "file_name,caption_predicted,start,end"
    assert lines[3] == f"'=long.wav,{expected[2][0]},4.0,5.5"


@pytest.mark.parametrize("block", [777, SAMPLE_RATE, 10**6])
def test_embed_windows_is_independent_of_block_size(block):
    encoder, samples = load_encoder("logmel"), torch.from_numpy(make_tone(0, 3.3))
    results = embed_windows(
        encoder, samples.split(block), SAMPLE_RATE, compute_window_spans(3.3, 1)
    )
    for frames, window_samples in zip(
        results, samples.tensor_split([SAMPLE_RATE, 2 * SAMPLE_RATE]), strict=True
    ):
        torch.testing.assert_close(frames, encoder.embed(window_samples, SAMPLE_RATE))


def test_caption_command_suggests_window_for_long_clip(run_caption, audio):
    soundfile.write("long.wav", make_tone(0, 100), SAMPLE_RATE)
    assert "--window" in run_caption("long.wav").stderr
    assert "--window" not in run_caption(audio).stderr


def test_caption_command_rejects_clip_over_an_hour(run_caption, audio):
    soundfile.write("hours.wav", np.zeros(3601 * 1000, np.int16), 1000)
    result = run_caption("hours.wav")
    assert (result.returncode, result.stdout) == (1, "")
    assert "over an hour" in result.stderr


def test_captioner_rejects_different_encoder(run_caption, captioner, audio):
    (other,) = ensure_embedded(audio, encoder="logmel,pool=2", out="other")
    with pytest.raises(DataError, match="trained with the encoder logmel"):
        captioner.caption_embeddings(other)
    for options in (["--cache", "other"], ["--encoder", "logmel,pool=2"]):
        result = run_caption(audio, *options)
        assert (result.returncode, result.stdout) == (1, "")
        assert "logmel,pool=2" in result.stderr


def test_encoder_snapshot_makes_run_portable(audio, tmp_path):
    weights = write_convnext_checkpoint(tmp_path)
    run = write_run(tmp_path / "run", load_encoder(weights=weights).identity)
    with pytest.raises(UsageError, match="Give --weights FILE"):
        Captioner.load(run.path).caption(audio / "b.flac")
    expected = Captioner.load(run.path, weights=weights).caption(audio / "b.flac")
    save_encoder_snapshot(run, weights)
    weights.unlink()
    moved = run.path.rename(tmp_path / "moved")
    assert Captioner.load(moved).caption(audio / "b.flac") == expected

    tensors = read_weights(moved / "encoder.safetensors")[0]
    tensors["stages.0.0.gamma"] += 0.01
    write_weights(moved / "encoder.safetensors", tensors)
    with pytest.raises(DataError, match="weights hash"):
        Captioner.load(moved).caption(audio / "b.flac")


def test_captioner_finds_encoder_in_training_root(audio, tmp_path, root, publish):
    publish_checkpoint(publish, "convnext", write_convnext_checkpoint(tmp_path))
    run = write_run(tmp_path / "run", load_encoder(root=root).identity)
    run.write("run.json", run.read("run.json") | {"facts": run.facts | {"root": str(root)}})
    assert Captioner.load(run.path).caption(audio / "b.flac")
    assert not (tmp_path / "weights").exists()


def test_encoder_snapshot_copies_hugging_face_directory(audio, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, conv_dim=[8] * 7, **sizes)
    transformers.Wav2Vec2Model(config).save_pretrained(tmp_path / "local_model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "local_model")
    run = write_run(tmp_path / "run", load_encoder("hf:local_model,pool=4").identity)
    expected = Captioner.load(run.path).caption(audio / "b.flac")
    save_encoder_snapshot(run, None)
    shutil.rmtree(tmp_path / "local_model")
    assert Captioner.load(run.path.rename("moved")).caption(audio / "b.flac") == expected


def test_model_extend_preserves_captions(captioner, audio):
    frames = captioner.encoder.embed(torch.from_numpy(make_tone(1)), SAMPLE_RATE)
    clip = frames, torch.tensor([len(frames)])
    before = captioner.model.generate_captions(*clip)
    extended = captioner.model.extend([], ["farm"])
    assert (
        extended.generate_captions(*clip, ["farm"]) == extended.generate_captions(*clip) == before
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.wav"], "neither a file, a directory nor a corpus"),
        (["audio", "--task", "clotho"], "Choose from: plain, wordy"),
        (["audio", "--window", 0], "0.25 to 3600 seconds"),
        (["audio", "--beam", 0], "from 1 to 64"),
        (["audio", "--min-tokens", 9], "above max_tokens"),
        (["audio", "--model", "conete"], "conette, dcase2024"),
        (["audio", "--model", "audio"], "is not a run"),
        (["audio", "--cache", "audio"], "no embedding cache"),
        (["audio", "--out", "audio"], "is a directory"),
        (["audio", "--out", "audio/b.flac"], "add --force"),
        (["audio", "--out", "audio/b.flac/x.csv"], "cannot be written"),
    ],
)
def test_caption_command_reports_invalid_arguments(run_caption, audio, arguments, message):
    result = run_caption(*arguments)
    assert result.returncode in (1, 2)
    assert message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("vocabulary.json", '"rain",', "", "of the wrong shape"),
        ("vocabulary.json", '"tokens"', '"words"', "has been edited"),
        ("run.json", '"layers": 1', '"layers": 2', "missing"),
        ("run.json", '"heads": 2', '"heads": 0', "has been edited"),
        ("run.json", '"dim": ', '"dim": -', "has been edited"),
        ("run.json", '"plain"', '"other"', "has been edited"),
    ],
)
def test_captioner_load_rejects_edited_run(run, name, old, new, message):
    (run.path / name).write_text((run.path / name).read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        Captioner.load(run.path)


def test_captioner_rejects_invalid_arguments(captioner, audio):
    with pytest.raises(UsageError, match="sample rate"):
        captioner.caption(make_tone(0))
    with pytest.raises(UsageError, match="floats"):
        captioner.caption(np.zeros(SAMPLE_RATE, np.int16), SAMPLE_RATE)
    with pytest.raises(UsageError, match="channels, samples"):
        captioner.caption(np.zeros((SAMPLE_RATE, 2)), SAMPLE_RATE)
    with pytest.raises(MissingDataError, match="caption_clips"):
        captioner.caption(audio)
    with pytest.raises(UsageError, match="list of embeddings"):
        captioner.caption_embeddings(torch.zeros(5, captioner.model.encoder.dim))


def test_caption_embeddings_ignores_padding(captioner):
    clips = [
        captioner.encoder.embed(torch.from_numpy(make_tone(n, 1 + 3 * n)), SAMPLE_RATE)
        for n in range(3)
    ]
    expected = captioner.caption_embeddings(clips)
    batch = AdvancedCollate({"embedding": 0.0})([{"embedding": clip} for clip in clips])
    padded, lengths = batch["embedding"], batch["embedding_lengths"]
    assert captioner.caption_embeddings(padded, lengths) == expected
    assert captioner.caption_embeddings(list(padded.numpy()), lengths.tolist()) == expected
    assert captioner.caption_embeddings(padded, [padded.shape[1]] * 3) != expected
    for embeddings in (padded, padded.numpy() + 1, list(padded)):
        with pytest.raises(UsageError, match="embedding_lengths"):
            captioner.caption_embeddings(embeddings)
    for invalid in (lengths[:2], lengths + 1, lengths * 0, lengths / lengths.max()):
        with pytest.raises(UsageError, match="lengths"):
            captioner.caption_embeddings(padded, invalid)


@pytest.mark.parametrize("shape", [(32, SAMPLE_RATE), (2, 1, SAMPLE_RATE)])
def test_caption_refuses_batch_tensor(captioner, shape):
    with pytest.raises(UsageError, match="batch as a list"):
        captioner.caption(torch.zeros(shape), SAMPLE_RATE)
    with pytest.raises(UsageError, match="batch as a list"):
        captioner.caption_windows(torch.zeros(shape), 1, SAMPLE_RATE)


def test_caption_does_not_cancel_antiphase_channels(captioner, tmp_path):
    channels, path = np.stack([make_tone(1), -make_tone(1)]), tmp_path / "opposite.wav"
    soundfile.write(path, channels.T, SAMPLE_RATE, "FLOAT")
    expected = captioner.caption(make_tone(1), SAMPLE_RATE)
    assert expected != captioner.caption(0 * make_tone(1), SAMPLE_RATE)
    assert captioner.caption([path, channels], SAMPLE_RATE) == [expected] * 2
    assert [window.text for window in captioner.caption_windows(path, 2)] == [expected]


def test_caption_refuses_long_audio_at_low_rate(captioner, tmp_path):
    samples, path = np.zeros(720_000, np.float32), tmp_path / "slow.flac"  # 200 hours at 1 Hz
    soundfile.write(path, samples, 1)
    with pytest.raises(DataError, match=r"slow\.flac lasts over an hour"):
        captioner.caption(path)
    with pytest.raises(DataError, match=r"slow\.flac.*limit"):
        captioner.caption_windows(path, 10)
    with pytest.raises(UsageError, match="over an hour"):
        captioner.caption(samples, 1)


@pytest.fixture
def segment_table(tmp_path):
    soundfile.write(
        tmp_path / "a.wav", np.concatenate([*map(make_tone, range(3))]), SAMPLE_RATE, "FLOAT"
    )
    path = tmp_path / "segments.csv"
    path.write_text("file_name,start,end,caption\na.wav,0,2,a dog\na.wav,2,4,rain\na.wav,2,,wind\n")
    return path


def test_caption_cuts_segments_and_evaluate_joins_them(run_caption, captioner, segment_table, cli):
    expected = captioner.caption(
        [make_tone(0), make_tone(1), np.concatenate([make_tone(1), make_tone(2)])], SAMPLE_RATE
    )
    assert len(set(expected)) > 1
    names = ["a.wav#t=0.0,2.0", "a.wav#t=2.0,4.0", "a.wav#t=2.0,"]
    out = segment_table.with_name("out.csv")
    assert run_caption(segment_table, "--out", out).returncode == 0
    assert read_candidates(out) == dict(zip(names, expected, strict=True))
    assert evaluate(out, segment_table).names == names
    cache = embed(segment_table, out=out.with_name("cache"), encoder="logmel").folder
    segment_table.with_name("a.wav").unlink()
    assert parse_captions(run_caption(segment_table, "--cache", cache, "--json")) == expected


def test_caption_windows_of_segment_have_times_in_file(captioner, segment_table):
    windows = captioner.caption_clips(segment_table, window=2)
    expected = captioner.caption([make_tone(index) for index in (0, 1, 1, 2)], SAMPLE_RATE)
    assert [window.text for window in windows] == expected
    assert [window[2:] for window in windows] == [(0, 2), (2, 4), (2, 4), (4, 6)]


def test_caption_command_exits_on_sigterm(run, tmp_path):
    soundfile.write(tmp_path / "slow.flac", np.zeros(50_000, np.int16), 1)  # 14 hours
    arguments = [
        "--model",
        run.path,
        tmp_path / "slow.flac",
        "--window",
        1,
        "--out",
        tmp_path / "o.csv",
    ]
    with start_command("caption", *arguments) as process:
        try:
            while "Captioning" not in (line := process.stderr.readline(20)):
                assert line
            process.terminate()
            assert process.wait(timeout=30) != 0
        finally:
            process.kill()
    assert not (tmp_path / "o.csv").exists()
