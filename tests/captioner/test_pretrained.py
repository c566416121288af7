import json
import shutil

import pytest
import soundfile
import torch

from aac_datasets.base.errors import DataError, DownloadError, UsageError
from aac_datasets.base.files import compute_checksum
from aac_datasets.base.manifests import get_manifest_directory, load_manifest
from aac_datasets.cache import embed
from aac_datasets.captioner import Captioner
from aac_datasets.captioner.loading import load_model
from aac_datasets.encoders import load_encoder
from aac_datasets.recipes.snapshots import save_encoder_snapshot
from tests.support.captioner import (
    GOLDEN_TOKENS,
    TASKS,
    get_golden_caption,
    make_decoder_state,
    publish_captioners,
    write_run,
)
from tests.support.golden import (
    generate_waveform,
    publish_checkpoint,
    write_convnext_checkpoint,
)
from tests.support.real_data import read_complete_file


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("published")


@pytest.fixture
def clip(tmp_path):
    (tmp_path / "audio").mkdir()
    soundfile.write(tmp_path / "audio/clip.wav", generate_waveform(41_600), 32_000, "FLOAT")
    return tmp_path / "audio/clip.wav"


def test_conette_captions_waveform_as_golden(publish, checkpoint_directory, root, clip, cli):
    publish_captioners(publish, checkpoint_directory)
    captioner = Captioner.load("conette", root=root, device="cpu")
    assert captioner.tasks == tuple(TASKS)
    assert captioner.model.encoder.training_data == "AS-AC"
    assert [captioner.caption(clip, task=task) for task in TASKS] == list(
        map(get_golden_caption, TASKS)
    )
    assert get_golden_caption("clotho") != get_golden_caption("macs")

    # With a `convnext` cache, captioning needs neither the network nor the audio.
    publish_checkpoint(publish, "convnext", write_convnext_checkpoint(checkpoint_directory))
    csv_path = clip.with_name("list.csv")
    csv_path.write_text(f"file_name\n{clip.name}\n{shutil.copy(clip, clip.with_stem('copy')).name}")
    assert embed(csv_path, root=root).folder.name == "convnext"
    publish.mirror.files.clear()
    clip.unlink()
    result = cli("caption", "--model", "conette", "--root", root, csv_path, "--json")
    captions = [row["caption_predicted"] for row in json.loads(result.stdout)]
    assert captions == [get_golden_caption("clotho")] * 2


def test_encoder_snapshot_copies_conette_encoder(
    publish, checkpoint_directory, root, clip, tmp_path
):
    publish_captioners(publish, checkpoint_directory)
    loaded = load_model("conette", root)
    run = write_run(tmp_path / "run", loaded.model.encoder)
    save_encoder_snapshot(run, loaded.weights)
    assert Captioner.load(run.path, root=tmp_path / "empty").caption(clip)


def test_dcase2024_rejects_tasks_and_other_encoders(publish, checkpoint_directory, root, clip):
    publish_captioners(publish, checkpoint_directory)
    publish_checkpoint(
        publish, "convnext-dcase2024", write_convnext_checkpoint(checkpoint_directory)
    )
    captioner = Captioner.load("dcase2024", root=root)
    assert captioner.model.encoder.name == "convnext-dcase2024"
    assert captioner.model.vocabulary.repeatable == tuple(range(4, 12))
    assert captioner.caption(clip)
    with pytest.raises(UsageError, match="without tasks"):
        captioner.caption(clip, task="clotho")
    with pytest.raises(DataError, match="not the published file of convnext-dcase2024"):
        Captioner.load("dcase2024", root=root, weights=checkpoint_directory / "conette.bin")


def test_conette_loads_config_without_task_tokens(publish, checkpoint_directory, root, clip):
    publish_captioners(publish, checkpoint_directory, has_task_tokens=False)
    captioner = Captioner.load("conette", root=root, device="cpu")
    assert "<bos_clotho>" not in (root / "weights/conette/config.json").read_text()
    assert captioner.model.vocabulary.tokens == tuple(GOLDEN_TOKENS)
    assert captioner.caption(clip, task="macs") == get_golden_caption("macs")


def test_dcase2024_loads_published_tokenizer(
    shared, publish, checkpoint_directory, root, clip, tmp_path
):
    entries = load_manifest("captioners")["dcase2024"]
    tokenizer = read_complete_file(shared / "data", "dcase2024_tokenizer.json")
    publish.mirror.add(entries["vocabulary"]["url"], tokenizer)  # under its published checksum
    torch.save({"state_dict": make_decoder_state(4371)}, weights_path := tmp_path / "weights.ckpt")
    publish.mirror.add(entries["weights"]["url"], weights_path)
    manifest = (get_manifest_directory() / "captioners.toml").read_text()
    manifest = manifest.replace(
        entries["weights"]["checksum"], compute_checksum(weights_path, "md5")
    )
    (publish.manifests / "captioners.toml").write_text(manifest)
    publish_checkpoint(
        publish, "convnext-dcase2024", write_convnext_checkpoint(checkpoint_directory)
    )

    captioner = Captioner.load("dcase2024", root=root)
    vocabulary = captioner.model.vocabulary
    assert (len(vocabulary), vocabulary.tasks) == (4371, ())
    assert vocabulary.tokens[4:10] == ("a", "the", "and", "is", "in", ",")
    token_ids = [1, *vocabulary.encode("a dog barks"), 9, *vocabulary.encode("and birds chirp"), 2]
    assert vocabulary.decode(token_ids) == "a dog barks, and birds chirp"
    assert {*captioner.caption(clip).replace(",", " ").split()} < {*vocabulary.tokens}


def test_load_model_names_destination_when_download_fails(root):
    with pytest.raises(DownloadError, match=r"save it as .*weights/conette/pytorch_model\.bin"):
        Captioner.load("conette", root=root)


def test_load_model_rejects_ambiguous_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "conette", load_encoder("logmel").identity)
    with pytest.raises(UsageError, match=r"\./conette or published:conette"):
        Captioner.load("conette")
    assert Captioner.load("./conette").tasks == ("plain", "wordy")
    with pytest.raises(DownloadError):
        Captioner.load("published:conette")
