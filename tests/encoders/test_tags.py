import csv

import pytest
import soundfile

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import embed
from aac_datasets.encoders import named_tags, tag_names
from tests.support.golden import generate_waveform, load_golden


@pytest.fixture
def classes(publish):
    rows = "".join(f'{index},/m/{index},"Class, {index}"\n' for index in range(527))
    publish.file("audioset", "class_labels_indices.csv", f"index,mid,display_name\n{rows}".encode())


@pytest.fixture
def audio(tmp_path):
    (tmp_path / "audio").mkdir()
    soundfile.write(tmp_path / "audio/a.wav", generate_waveform(41_600), 32_000, "FLOAT")
    return tmp_path / "audio"


@pytest.mark.usefixtures("classes")
def test_embed_command_writes_golden_tags(audio, root, weights, cli, tmp_path, mirror):
    (audio / "empty.wav").touch()
    for _ in ("computed", "cached"):
        cli("embed", audio, "--root", root, "--weights", weights, "--tags", tmp_path / "tags.csv")
        rows = list(csv.DictReader((tmp_path / "tags.csv").read_text().splitlines()))
    probabilities = load_golden("convnext_tiny_1p3s")["clip_probs"].tolist()
    expected = {f"Class, {index}": p for index, p in enumerate(probabilities) if p >= 0.3}
    actual = {row["tag"]: float(row["probability"]) for row in rows}
    assert actual == pytest.approx(expected, abs=2e-4)
    assert list(actual.values()) == sorted(actual.values(), reverse=True)
    assert {row["file_name"] for row in rows} == {"a.wav"}
    assert len(mirror.get_requests()) == 1


def test_tag_names_reads_real_class_list(real_root):
    names, probabilities = tag_names(real_root), generate_waveform(527).abs() / 10
    assert (names[0], names[526]) == ("Speech", "Field recording")
    assert list(named_tags(probabilities, names)) == [names[probabilities.argmax()]]


def test_tag_names_rejects_truncated_class_list(publish, root):
    publish.audioset_tags([])
    with pytest.raises(DataError, match="does not number 527 classes"):
        tag_names(root)


def test_embed_rejects_invalid_tags_options_before_job(audio, root, convnext):
    for options, message in [
        ({"encoder": "logmel"}, "gives no AudioSet tags"),
        ({"encoder": convnext.pooled(2)}, "need every frame"),
        ({"shard": (0, 2)}, "without --shard"),
        ({"tags": audio / "a.wav"}, "was not written by this command"),
        ({"tags": audio}, "is a directory"),
    ]:
        with pytest.raises(UsageError, match=message):
            embed(audio, root=root, **{"encoder": convnext, "tags": root / "t.csv"} | options)
    assert not root.exists()
