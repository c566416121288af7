"""`save_run`, `export_model`, and exports on the Hugging Face Hub."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from aac_datasets import AudioFolder
from aac_datasets.base.errors import DataError, DownloadError, UsageError
from aac_datasets.cache import EmbeddingCache, embed
from aac_datasets.captioner import (
    Architecture,
    Batch,
    Captioner,
    Model,
    Network,
    Search,
    Vocabulary,
    export_model,
    loss_sum,
    save_run,
)
from aac_datasets.captioner.loading import load_model
from aac_datasets.captioner.trainer import train
from aac_datasets.captioner.vocabulary import EOS
from aac_datasets.encoders import load_encoder
from aac_datasets.overlap.leakage import Clip, ClipList
from aac_datasets.recipes.files import load_recipe
from aac_datasets.recipes.snapshots import save_encoder_snapshot
from aac_datasets.report import write_report
from aac_datasets.training.results import write_clip_lists
from aac_datasets.training.trainer import fork_seeded_rng
from tests.support.captioner import WORDS, write_run
from tests.support.golden import create_convnext_state

STORED = Path(__file__).parents[1] / "released/stored"
TONES = STORED / "tones"
CLIPS = sorted(TONES.glob("test-*.wav"))


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def identity():
    return load_encoder("logmel").identity


@pytest.fixture
def exported():
    return export_model(STORED / "finished/captioner", "exported")


@pytest.fixture
def upload(publish, exported):
    def upload_files(revision="main"):
        for path in exported.iterdir():
            url = f"https://huggingface.co/user/model/resolve/{revision}/{path.name}"
            publish.hub.add_file(url, path.read_bytes())

    return upload_files


def find_in_files(directory, texts):
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    return [text for text in texts if any(str(text).encode() in content for content in contents)]


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def tune(init, out="tuned", **options):
    sets = {role: TONES / f"{role}.csv" for role in ("train", "val", "test")}
    result = train(out, init=init, settings={"epochs": 1}, **sets | options)
    return " ".join(caveat for entry in result.scores.values() for caveat in entry["caveats"])


def test_export_of_released_run_captions_identically_without_private_text(cli):
    run, out = STORED / "finished/captioner", Path("out")
    assert cli("export", run, "--out", out).returncode == 0
    assert Captioner.load(out).caption(CLIPS) == Captioner.load(run).caption(CLIPS)
    captions = {text for item in AudioFolder(TONES / "train.csv") for text in item["captions"]}
    private = ["tones", "train-0", "test-0", ".wav\n", "/tmp/aac", "22704acfc3145c99", *captions]
    assert len(find_in_files(run, private)) >= 6
    assert find_in_files(out, [*private, STORED]) == []
    _, front_matter, card = (out / "README.md").read_text().split("---\n", 2)
    (result,) = yaml.safe_load(front_matter)["model-index"][0]["results"]
    assert {"type": "cider_d", "value": 7.5} in result["metrics"]
    count = sum(tensor.numel() for tensor in load_model(run).model.network.parameters())
    assert f"| Total parameters | {count:,} |" in card
    assert "| private data | Ask the author. |" in card
    assert "not empty" in cli("export", run, "--out", out).stderr
    assert "already an export" in cli("export", out, "--out", "other").stderr


def test_export_sorts_vocabulary_and_keeps_tasks_and_settings(identity):
    run = write_run(Path("run"), identity, tasks=("wordy", "plain"))
    original, copy = Captioner.load(run.path), Captioner.load(export_model(run.path, "out"))
    assert list(copy.model.vocabulary.tokens[4:-2]) == sorted(WORDS.split())
    assert (copy.tasks, copy.model.search) == (original.tasks, original.model.search)
    assert copy.model.network.architecture == original.model.network.architecture
    for task in (None, "plain"):
        assert copy.caption(CLIPS, task=task) == original.caption(CLIPS, task=task)


def test_export_card_has_licences_and_caveats_without_set_names(identity, tmp_path):
    run = write_run(Path("run"), identity, tasks=("<b>|x",))
    sets = {"wavcaps:bbc": "wavcaps/secret.flac", "/home/me/secret, a.csv": "folder/secret.wav"}
    write_clip_lists(
        run.path, "train", [ClipList(name, [Clip(key)], tmp_path) for name, key in sets.items()]
    )
    caveat = "2 clips of secret/test.csv may share audio with /home/me/secret, a.csv: unknown."
    entry = {"cider_d": 0.25, "caveats": [caveat], "models": {"fense": "/home/me/secret"}}
    run.write("scores.json", {"secret/test.csv (plain)": entry})
    out = export_model(run.path, "out")
    card = (out / "README.md").read_text()
    assert find_in_files(out, ["secret", "/home", "model-index", "<b>|x |"]) == []
    assert "| wavcaps:bbc | Academic use only." in card
    assert "2 clips of unlisted test set 1 may share audio with private train set 2" in card
    assert r"\<b\>\|x" in card


def test_export_as_init_gives_caveat_for_later_generations(exported):
    expected = "not compared with the training data of the --init model (private data"
    assert expected in tune(exported, test=TONES / "test.csv")
    assert expected in tune(export_model("tuned", "second"), "third")
    assert load_model("second").trained_on == load_model(exported).trained_on


def test_export_as_init_names_published_subsets(identity, tmp_path):
    run, root = write_run(Path("run"), identity), shutil.copytree(STORED / "root", "root")
    clips = ClipList("clotho:dev+clotho:eval[2 clips 0a1b2c3d]", [Clip("clotho/a.wav")], tmp_path)
    write_clip_lists(run.path, "train", [clips])
    caveats = tune(export_model(run.path, "out"), test="clotho:eval", root=root)
    assert "trained on all or part of a subset that has 4 of these clips" in caveats
    assert "not compared with the training data of the --init model (clotho:dev" in caveats
    card = (export_model("tuned", "second") / "README.md").read_text()
    assert "### clotho:eval, 4 clips" in card
    assert "| clotho:dev | Each clip keeps its Freesound licence" in card


def test_export_includes_local_encoder_weights():
    state = create_convnext_state()
    run = write_run(Path("run"), load_encoder(weights=state).identity)
    with pytest.raises(UsageError, match="Give --weights FILE"):
        Captioner.load(export_model(run.path, "without")).caption(CLIPS[0])
    assert 'weights="..."' in Path("without/README.md").read_text()
    save_encoder_snapshot(run, state)
    captioner = Captioner.load(export_model(run.path, "with"))
    assert captioner.encoder.identity == captioner.model.encoder


def test_export_includes_local_hub_directory_without_its_path(tmp_path):
    source = Path(shutil.copytree(STORED / "whisper", tmp_path / "secret"))
    edit_json(source / "config.json", lambda config: config.update(_name_or_path=str(source)))
    run = write_run(Path("run"), load_encoder(f"hf:{source},pool=2").identity)
    expected, out = Captioner.load(run.path).caption(CLIPS), export_model(run.path, "out")
    shutil.rmtree(source)
    assert Captioner.load(out).caption(CLIPS) == expected
    assert find_in_files(out, ["secret", tmp_path]) == []
    edit_json(out / "encoder/config.json", lambda config: config.update(attn_implementation="a/b"))
    with pytest.raises(DataError, match="names code or other files"):
        Captioner.load(out)


def test_export_never_imports_custom_encoder(identity):
    Path("custom.py").write_text("open('imported', 'w').close()")
    run = write_run(Path("run"), replace(identity, name="custom.py:Encoder"))
    out = export_model(run.path, "out")
    for use in (lambda: Captioner.load(out).caption(CLIPS[0]), lambda: tune(out)):
        with pytest.raises(UsageError, match="Give it as --encoder"):
            use()
    assert not Path("imported").exists()
    assert Captioner.load(out, encoder="logmel").caption(CLIPS[0])


def test_export_refuses_path_in_encoder_settings(identity):
    run = write_run(Path("run"), replace(identity, front_end={"checkpoint": "/home/me/a.pt"}))
    with pytest.raises(UsageError, match=r"local path \"/home/me/a\.pt"):
        export_model(run.path, "out")
    assert not Path("out").exists()


def test_load_fetches_hub_id_once_per_revision(upload, exported, mirror):
    upload()
    upload("v1")
    expected = Captioner.load(exported).caption(CLIPS)
    assert Captioner.load("user/model").caption(CLIPS) == expected
    assert Captioner.load("hf:user/model@v1").caption(CLIPS) == expected
    assert mirror.get_requests("resolve/v1/model.safetensors")
    mirror.requests.clear()
    assert "not compared" in tune("hf:user/model")
    assert Captioner.load("user/model@v1").caption(CLIPS) == expected
    assert mirror.requests == []


def test_load_prefers_local_path_and_explains_mistyped_one(identity, mirror):
    write_run(Path("user/model"), identity)
    assert Captioner.load("user/model").tasks == ("plain", "wordy")
    with pytest.raises(UsageError, match="Did you mean user/model"):
        Captioner.load("user/modle")
    with pytest.raises(UsageError, match="write hf:user/xyz"):
        Captioner.load("user/xyz")
    assert mirror.requests == []
    with pytest.raises(DownloadError, match="'usr/model' is not a local directory"):
        Captioner.load("usr/model")


def test_recipe_file_keeps_hub_id_of_init():
    Path("recipes").mkdir()
    Path("recipes/a.toml").write_text('init = "user/model@v1"')
    settings = {"data.train": ["clotho:dev"], "data.val": ["clotho:val"]}
    assert load_recipe("recipes/a.toml", settings).init == "hf:user/model@v1"


@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [
        ("../outside.json", {}, "is not a file of an export"),
        ("encoder.py", {}, "is not a file of an export"),
        ("run.json", {"size": 2**30}, "the size of run.json"),
        ("run.json", {"size": 10}, "exceeds its listed 10 bytes"),
        ("run.json", {"checksum": "sha256:" + "0" * 64}, "wrong checksum"),
        ("run.json", {"padding": " " * 2**20}, "exceeds 1,048,576 bytes"),
    ],
)
def test_load_refuses_invalid_hub_manifest(upload, exported, name, entry, message):
    edit_json(
        exported / "export.json",
        lambda content: content["files"].update({name: content["files"]["run.json"] | entry}),
    )
    upload()
    with pytest.raises((DataError, DownloadError), match=message):
        Captioner.load("user/model")
    assert not [*Path("weights").rglob("*.json")]


def test_load_ignores_root_and_refuses_encoder_path_in_export(exported, tmp_path):
    (tmp_path / "other/weights").mkdir(parents=True)
    edit_json(exported / "run.json", lambda run: run["facts"].update(root="other"))
    assert load_model(exported).root == Path()
    edit_json(exported / "run.json", lambda run: run["facts"]["encoder"].update(name="hf:../a"))
    with pytest.raises(DataError, match="names a local path"):
        Captioner.load(exported)


def test_save_run_of_own_loop_captions_reports_exports_and_tunes():
    embed(TONES / "train.csv", encoder="logmel", out="cache")
    dataset = AudioFolder(TONES / "train.csv", embeddings="cache")
    identity = EmbeddingCache("cache").encoder
    vocabulary = Vocabulary.from_captions(texts[0] for texts in dataset[:, "captions"])

    def collate(items):
        ids = [[vocabulary.start(), *vocabulary.encode(i["captions"][0]), EOS] for i in items]
        return Batch.of([item["embedding"] for item in items], ids)

    (batch,), log = DataLoader(dataset, batch_size=8, collate_fn=collate), []
    with fork_seeded_rng(0):
        network = Network(Architecture(16, 2, 1, 16, 0, 0), identity.dim, len(vocabulary))
    network.standardize_input(batch.frames.mean(0), batch.frames.std(0))
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(40):
        loss = loss_sum(network, batch) / batch.target_counts.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log.append({"train_loss": loss.item()})
    model = Model(network, vocabulary, identity, Search(min_tokens=1))
    run = save_run(
        model, "runs/own", train=dataset + dataset, log=log, settings={"learning_rate": 0.02}
    )

    assert network.training
    expected = [vocabulary.decode(ids) for ids in batch.tokens.tolist()]
    assert len(set(expected)) > 1
    for directory in (run, export_model(run, "exported")):
        assert [
            c.text for c in Captioner.load(directory).caption_clips(TONES / "train.csv")
        ] == expected
    assert "learning_rate: 0.02" in write_report(run).path.read_text()
    caveats = tune(run, train=TONES / "test.csv", test=TONES / "train.csv")
    assert "The --init model was trained on 8 of these clips" in caveats
    assert "(unrecorded data" in tune(save_run(model, "runs/bare"), "other")
    assert write_report("runs", "runs.html").kind == "run"


def test_save_run_rejects_invalid_arguments_and_writes_nothing(identity):
    model = load_model(write_run(Path("run"), identity).path).model
    with pytest.raises(UsageError, match="not empty"):
        save_run(model, "run")
    with pytest.raises(DataError, match="input_dim=3"):
        save_run(replace(model, encoder=replace(identity, dim=3)), "out")
    with pytest.raises(UsageError, match="list of dicts of numbers"):
        save_run(model, "out", log=[2.5])
    with pytest.raises(UsageError, match="neither a file"):
        save_run(model, "out", train="missing.csv")
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_caption_window_rejects_encoder_without_sample_rate(cli, identity):
    run = write_run(Path("run"), replace(identity, name="arrays", frame_seconds=0.0))
    result = cli("caption", CLIPS[0], "--model", run.path, "--window", 1)
    assert (result.returncode, "has no sample rate" in result.stderr) == (2, True)
