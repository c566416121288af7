import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score

from aac_datasets.backends.agreement import DeviceMismatchError
from aac_datasets.base.errors import AudioError, DataError
from aac_datasets.encoders.images import ImageEncoder
from aac_datasets.vision.keywords import KEYWORDS, evaluate, predict, train
from aac_datasets.vision.keywords.network import GatedMlpBlock
from tests.support.emulated_device import corrupt_operator
from tests.support.images import COLORS, make_image, publish_flickr8k_images


@pytest.fixture
def keywords_command(cli, root):
    return lambda name, *arguments: cli("vision", "keywords", name, "--root", root, *arguments)


@pytest.fixture
def keywords_file(tmp_path):
    (tmp_path / "keywords.txt").write_text("\n".join(COLORS))
    return tmp_path / "keywords.txt"


def test_predict_scores_readable_images_and_names_others(keywords_command, clip_model, tmp_path):
    (directory := tmp_path / "photos/trip").mkdir(parents=True)
    image, exif = make_image(0), Image.Exif()
    exif[0x0112] = 6
    image.save(directory / "=upright.png")
    image.transpose(Image.Transpose.ROTATE_90).save(directory / "ROTATED.PNG", exif=exif)
    (directory / "cut.png").write_bytes((directory / "ROTATED.PNG").read_bytes()[:500])
    (directory / "notes.txt").touch()
    arguments = directory.parent, "--model", clip_model, "--out", tmp_path / "scores.csv"
    result = keywords_command("predict", *arguments)
    assert (result.returncode, "cut.png is truncated" in result.stderr) == (1, True)
    table = pd.read_csv(tmp_path / "scores.csv")
    assert list(table) == ["file_name", "keyword", "score"]
    assert list(table.file_name.unique()) == ["trip/=upright.png", "trip/ROTATED.PNG"]
    assert table.keyword.tolist() == [*KEYWORDS] * 2
    assert np.allclose(*table.score.to_numpy().reshape(2, -1), atol=1e-5)
    with pytest.raises(AudioError, match=r"cut\.png"):
        predict(directory, clip_model)


def test_predict_fills_prompt_and_ranks_top_k(clip_model, image_tables):
    path = image_tables["test"].parent / "test/test0.jpg"
    named = predict(path, clip_model, keywords=["cat", "dog", "x"], prompt="photo of")
    texts = [f"this is a photo of {keyword}" for keyword in named.keyword]
    assert predict(path, clip_model, keywords=texts).score.tolist() == named.score.tolist()
    top = predict(path, clip_model, keywords=named.keyword, prompt="photo-of", top_k=2)
    assert top.to_numpy().tolist() == named.nlargest(2, "score").to_numpy().tolist()


def test_predict_separates_equal_names_of_two_directories(clip_model, tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        make_image(seed).save(tmp_path / name / "1.jpg")
    table = predict([tmp_path / "a", tmp_path / "b"], clip_model, keywords=["dog"])
    assert table.file_name.tolist() == [str(tmp_path / name / "1.jpg") for name in "ab"]


def test_predict_reads_cached_features_of_unchanged_images(tagger, image_tables, tmp_path):
    table = shutil.copytree(image_tables["test"].parent, tmp_path / "images") / "test.csv"
    evaluate(table, tagger.folder, root=tmp_path)
    make_image(7, COLORS["blue"]).save(table.parent / "test/test0.jpg")
    expected = predict(table, tagger.folder, root=tmp_path / "empty")
    with mock.patch.object(
        ImageEncoder, "load", autospec=True, side_effect=ImageEncoder.load
    ) as load:
        scores = predict([table, table], tagger.folder, root=tmp_path)
    assert [call.args[1].name for call in load.call_args_list] == ["test0.jpg"]
    pd.testing.assert_frame_equal(scores, expected, atol=1e-5)


def test_evaluate_names_missing_image_without_audio_terms(keywords_command, tagger, tmp_path):
    (table := tmp_path / "table.csv").write_text("file_name,caption\nabsent.jpg,red\n")
    stderr = keywords_command("evaluate", table, "--model", tagger.folder).stderr
    assert "0 of 1 images are here" in stderr
    assert "1 image(s) are not in the cache" in stderr


@pytest.mark.parametrize("per", ["caption", "image"])
def test_evaluate_equals_scikit_learn_on_predictions(clip_model, image_tables, root, per):
    table, keywords = image_tables["test"], [*COLORS, "something", "absent"]
    options = {"keywords": keywords, "root": root}
    (result,) = evaluate(table, clip_model, prompts="word", per=per, **options)
    rows = predict(table, clip_model, **options).merge(pd.read_csv(table))
    rows["label"] = [
        k in c.lower().split() for k, c in zip(rows.keyword, rows.caption, strict=True)
    ]
    if per == "image":
        rows = rows.groupby(["file_name", "keyword"], as_index=False).max()
    rows = rows[rows.keyword != "absent"]
    expected = {k: average_precision_score(g.label, g.score) for k, g in rows.groupby("keyword")}
    assert {k: values["aupr"] for k, values in result.by_keyword.items()} == pytest.approx(expected)
    assert result.aupr == pytest.approx(np.mean([*expected.values()]))
    assert result.prevalence == pytest.approx(rows.label.mean())
    assert "'absent'" in result.caveats[0]


def test_commands_train_and_tabulate_downloaded_flickr8k(
    keywords_command, cli, publish, root, clip_model, train_options, keywords_file, tmp_path
):
    run, table_path, keywords_path = (tmp_path / name for name in ("run", "t.csv", "k.csv"))
    result = keywords_command("evaluate", "flickr8k:test", "--model", clip_model)
    assert result.stderr.endswith("flickr8k_images --subsets test\n")
    publish_flickr8k_images(publish)
    cli("download", "--root", root, "flickr8k_images")
    result = keywords_command(
        *("train", "--out", run, "--recipe", "keywords-gmlp", "--keywords", keywords_file),
        *("--train", "flickr8k:train", "--val", "flickr8k:dev", "--test", "flickr8k:test"),
        *("--encoder", train_options["encoder"], "--json", "--set"),
        *(f"{key}={value}" for key, value in train_options["settings"].items()),
    )
    trained = json.loads(result.stdout)["scores"]["flickr8k:test"]
    assert trained["aupr"] == pytest.approx(2 / 3)  # the fraction of captions that name the color
    result = keywords_command(
        *("evaluate", "flickr8k:test", "--model", clip_model, "--model", run),
        *("--table", table_path, "--per-keyword", keywords_path),
    )
    assert "66.7 (66.7 to 66.7)" in result.stdout
    assert "(9 images)" in result.stdout
    table, clip_name = pd.read_csv(table_path), clip_model.removeprefix("hf:")
    assert table.system.tolist() == [f"{clip_name}, word", f"{clip_name}, photo of", str(run)]
    means = pd.read_csv(keywords_path).groupby("system", sort=False).aupr.mean()
    assert table.aupr.tolist() == pytest.approx(list(100 * means), abs=1e-3)


def test_train_learns_probabilities_and_survives_move(tagger, image_tables, tmp_path):
    assert [scores["aupr"] for scores in tagger.scores.values()] == pytest.approx([2 / 3])
    moved = shutil.copytree(tagger.folder, tmp_path / "moved")
    table = predict(image_tables["test"].parent / "test", moved, top_k=1)
    assert table.keyword.tolist() == [*COLORS] * 3
    assert table.score.between(2 / 9, 1).all()  # above the prevalence
    subset = predict(image_tables["test"], moved, keywords=["Blue"])
    assert subset.score[2] == table.score[2]


def test_train_and_evaluate_leave_out_rescaled_copy(tagger, train_options, image_tables, tmp_path):
    directory = image_tables["test"].parent
    Image.open(directory / "train/train0.jpg").resize((96, 80)).save(tmp_path / "copy.png")
    frame = pd.read_csv(image_tables["test"])
    frame["file_name"] = [str(directory / name) for name in frame.file_name]
    frame.loc[len(frame)] = str(tmp_path / "copy.png"), "red"
    assert train(tmp_path / "run", **train_options | {"test": frame}).dropped == 1
    (result,) = evaluate(frame, tagger.folder, root=tmp_path)
    assert (result.image_count, len(result.caveats)) == (9, 1)
    (result,) = evaluate(image_tables["dev"], tagger.folder, root=tmp_path)
    assert result.caveats == ("6 of these images, or their sources, chose the checkpoint.",)
    with pytest.raises(DataError, match="trained on every image"):
        evaluate(image_tables["train"], tagger.folder, root=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict {images} --model user/clip", "Give a run, or hf:ID"),
        ("predict {images} --model {resnet}", "is not a CLIP model"),
        ("predict {images} --model {clip} --prompt photo", "has no {keyword}"),
        ("predict {images} --model {run} --prompt word", "takes no prompt"),
        ("predict {images} --model {run} --keywords {table}", "was not trained for"),
        ("predict {table} --model {run} --out {table} --force", "is an input"),
        ("predict {run} --model {run}", "holds no images"),
        ("predict clotho:dev --model {run}", "has no images"),
        ("evaluate {images} --model {clip}", "9 images of"),
        ("evaluate {table} --model {clip} --table {table}", "is an input"),
        ("train --out {run}/new --train {images}", "has no captions"),
        (
            "train --out {run}/new --train {table} --set keywords=[wall] encoder=logmel",
            "encodes audio",
        ),
        ("train --out {run}/new", "Give --train"),
    ],
)
def test_commands_explain_mistake(
    keywords_command, tagger, clip_model, train_options, arguments, message
):
    table = train_options["test"]
    paths = {"images": table.parent / "test", "table": table, "run": tagger.folder}
    paths |= {"clip": clip_model, "resnet": train_options["encoder"]}
    result = keywords_command(*(word.format_map(paths) for word in arguments.split()))
    assert (bool(result.returncode), result.stdout) == (True, "")
    assert message in result.stderr


def test_gated_mlp_block_mixes_cells_only_through_gate():
    torch.manual_seed(0)
    block, cells = GatedMlpBlock(4, 3), torch.randn(1, 3, 4)
    changed = cells.clone()
    changed[0, 0] = torch.randn(4)
    torch.nn.init.zeros_(block.spatial.weight)
    assert torch.equal(block(cells)[0, 1:], block(changed)[0, 1:])
    block.spatial.weight.data[1, 0] = 1
    assert (block(cells) != block(changed)).any(-1).tolist() == [[True, True, False]]


@pytest.mark.parametrize("recipe", ["keywords", "keywords-gmlp"])
def test_train_and_predict_on_accelerator_match_cpu(
    accelerator, train_options, clip_model, tmp_path, recipe
):
    settings = train_options["settings"] | {"epochs": 2, "dropout": 0, "input_dropout": 0}
    scores = []
    for index, device in enumerate(["cpu", str(accelerator)]):
        options = {"settings": settings, "device": device, "root": tmp_path / f"root{index}"}
        run = train(tmp_path / f"run{index}", recipe, **train_options | options).folder
        options = {"keywords": list(COLORS), "device": device}
        scores.append(
            [predict(train_options["val"], m, **options).score for m in (run, clip_model)]
        )
    assert np.allclose(*scores, atol=5e-3)


def test_predict_detects_wrong_device_result(emulated_device, tagger, image_tables):
    with corrupt_operator(torch.ops.aten.addcmul), pytest.raises(DeviceMismatchError):
        predict(image_tables["dev"], tagger.folder, device=str(emulated_device))
