import json
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from aac_datasets import AudioFolder, Clotho
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import EmbeddingCache, embed
from aac_datasets.cache.format import read_shard
from aac_datasets.corpora.user_data import read_path
from aac_datasets.encoders import load_encoder
from tests.cache.clips import (
    assert_frames_close,
    compute_embeddings,
    list_shards,
    open_embeddings,
    read_all_rows,
    write_clip,
)
from tests.support.commands import start_command
from tests.support.golden import (
    create_convnext_state,
    publish_checkpoint,
    write_convnext_checkpoint,
)
from tests.support.waiting import wait_until


@pytest.fixture
def weights(tmp_path_factory):
    return write_convnext_checkpoint(tmp_path_factory.getbasetemp())


def parse_counts(stdout):
    report = json.loads(stdout)
    return report["embedded"], report["already_cached"], len(report["skipped"])


def test_embed_command_fills_default_cache(publish, root, cli):
    clips = len(publish.clotho("dev").audio)
    paths = Clotho(root, "dev", download=True)[:, "fpath"]
    result = cli("embed", "--root", root, "clotho:dev", "--encoder", "logmel")
    assert result.returncode == 0
    assert f"{clips} embedded, 0 already cached, 0 skipped" in result.stdout
    assert "Embedding clotho:dev" in result.stderr
    expected = [compute_embeddings(root / path)[0] for path in paths]
    shutil.rmtree((root / paths[0]).parent)
    assert_frames_close(
        Clotho(root, "dev", embeddings=root / "embeddings/logmel")[:, "embedding"], expected
    )
    again = cli("embed", "--root", root, "clotho:dev", "--encoder", "logmel", "--json")
    assert (again.returncode, parse_counts(again.stdout)) == (0, (0, clips, 0))


def test_embed_command_suggested_by_error_repairs_cache(publish, root, cli):
    publish.clotho("dev")
    dataset = Clotho(root, "dev", download=True)
    out = embed("clotho:dev", root=root, encoder="logmel").folder
    write_clip(root / dataset[1, "fpath"], rate=44_100)
    with pytest.raises(DataError) as caught:
        Clotho(root, "dev", embeddings=out)[1]
    assert cli(*shlex.split(str(caught.value).partition("aac-datasets ")[2])).returncode == 0
    assert Clotho(root, "dev", embeddings=out)[1]["embedding"].shape == (4, 224)


def test_embed_command_lists_skipped_clip_and_exits_1(audio, out, cli):
    (audio / "empty.wav").touch()
    result = cli("embed", audio, "--out", out, "--encoder", "logmel")
    assert result.returncode == 1
    assert f"empty: {audio / 'empty.wav'}" in result.stdout
    result = cli("embed", audio, "--out", out, "--encoder", "logmel", "--json")
    assert (result.returncode, parse_counts(result.stdout)) == (1, (0, 4, 1))
    assert json.loads(result.stdout)["skipped"][0]["key"] == "folder/empty.wav"


def test_embed_accepts_several_specs_and_duration_limits(audio, root, tmp_path):
    other = write_clip(tmp_path / "other/b.wav").parent
    report = embed(audio, other, root=root, encoder="logmel", min_duration=0.5, max_duration=1.5)
    assert (report.folder, report.embedded) == (root / "embeddings/logmel", 3)
    shutil.rmtree(audio)
    assert AudioFolder(audio, embeddings=report.folder)[:, "duration"] == [0.7, 1.0]
    with pytest.raises(UsageError, match="Name what to embed"):
        embed([audio, other])


def test_embed_command_downloads_weights_and_names_cache(audio, root, cli, publish, weights):
    publish_checkpoint(publish, "convnext", weights)
    result = cli("embed", audio, "--root", root, "--device", "cpu")
    assert (result.returncode, "training data: AS-AC" in result.stdout) == (0, True)
    expected = compute_embeddings(audio, load_encoder(weights=weights, device="cpu"))
    assert_frames_close(
        read_all_rows(open_embeddings(audio, root / "embeddings/convnext")), expected
    )
    save_file(create_convnext_state(), root / "same.safetensors")
    report = embed(audio, root=root, weights=root / "same.safetensors")
    assert (report.folder.name, report.already_cached) == ("convnext", 4)


def test_embed_command_separates_cache_of_unknown_weights(audio, root, cli, weights):
    result = cli("embed", audio / "tiny.flac", "--root", root, "--weights", weights)
    (directory,) = (root / "embeddings").iterdir()
    encoder = EmbeddingCache(directory).encoder
    assert (directory.name, encoder.training_data) == (
        f"convnext-{encoder.weights_hash[:12]}",
        "unknown",
    )
    assert "AS-AC" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 1, "--weights FILE"),
        (["--weights", "absent.pth"], 1, "no weights file"),
        (["--encoder", "wav2vec"], 2, "Unknown encoder"),
        (["--precision", "int4"], 2, "float32"),
        (["--shard", "2"], 2, "I/N"),
        (["--shard", "5/4"], 2, "no shard 5/4"),
        (["--device", "cuda:99"], 2, "--device cpu"),
    ],
)
def test_embed_command_invalid_option_leaves_no_cache(audio, root, cli, arguments, status, message):
    result = cli("embed", audio, "--root", root, *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
    assert not (root / "embeddings").exists()


def test_embed_command_resumes_after_full_disk(tmp_path, small_disk, cli):
    out, resize = small_disk
    clip = write_clip(tmp_path / "long.wav", seconds=40)
    result = cli("embed", clip, "--out", out, "--encoder", "logmel")
    assert (result.returncode, "The disk is full" in result.stderr) == (1, True)
    resize(1000)
    assert cli("embed", clip, "--out", out, "--encoder", "logmel").returncode == 0
    assert_frames_close(read_all_rows(open_embeddings(clip, out)), compute_embeddings(clip))


def test_embed_concurrent_identical_jobs_compute_once(audio, out):
    with ThreadPoolExecutor(2) as pool:
        reports = pool.map(lambda _: embed(audio, out=out, encoder="logmel"), range(2))
        assert sum(report.embedded for report in reports) == 4
    assert_frames_close(read_all_rows(open_embeddings(audio, out)), compute_embeddings(audio))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_embed_command_resumes_after_signal(tmp_path, out, cli, signal_number):
    audio = tmp_path / "endless"
    original = write_clip(audio / "0.wav", seconds=60, rate=8000)
    for number in range(1, 3000):
        (audio / f"{number}.wav").hardlink_to(original)
    process = start_command("embed", audio, "--out", out, "--encoder", "logmel", "--threads", 2)
    wait_until(lambda: process.poll() is not None or list_shards(out))
    process.send_signal(signal_number)
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number), stderr
    assert "Traceback" not in stderr
    done = {key.decode() for path in list_shards(out) for key in read_shard(path).keys}
    remaining = sorted(set(read_path(audio).values("key")) - done)
    for key in remaining[3:]:  # keep the rest of the test short
        (audio / key.removeprefix("folder/")).unlink()
    result = cli("embed", audio, "--out", out, "--encoder", "logmel", "--json")
    assert parse_counts(result.stdout) == (3, len(done), 0)
    frames = torch.stack(read_all_rows(open_embeddings(audio, out)))
    torch.testing.assert_close(
        frames, compute_embeddings(original)[0].expand_as(frames), atol=0.01, rtol=0
    )


def test_embed_command_merges_file_specs_by_directory(tmp_path, cli):
    files = [write_clip(tmp_path / f"{n % 2}/{n // 2}.wav", 0.2 + n / 10) for n in range(8)]
    out, options = tmp_path / "out", ("--encoder", "logmel", "--root", tmp_path)
    assert (
        "7 embedded" in cli("embed", *files, *options, "--out", out, "--min-duration", 0.25).stdout
    )
    assert len(list_shards(out)) <= 4
    assert "1 embedded, 7 already" in cli("embed", *files, *options, "--out", out).stdout
    for directory in ("0", "1"):
        assert_frames_close(
            read_all_rows(open_embeddings(tmp_path / directory, out)),
            compute_embeddings(tmp_path / directory),
        )
