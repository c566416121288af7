import pytest

from aac_datasets.base.errors import DataError
from aac_datasets.report import evaluate_runs
from aac_datasets.vision.keywords import train
from tests.report.browser_helpers import get_texts
from tests.support.images import write_image_corpus, write_resnet


def test_run_page_shows_images_and_each_keyword(open_report, tmp_path, root):
    tables = write_image_corpus(tmp_path / "images")
    options = {"train": tables["train"], "val": tables["dev"], "test": tables["test"], "root": root}
    options |= {"encoder": f"hf:{write_resnet(tmp_path / 'resnet')}", "settings": {"epochs": 1}}
    run = train(tmp_path / "run", keywords=["<b>red", "green", "blue"], **options).folder
    (tmp_path / "images/test/test1.jpg").unlink()
    page = open_report(run)
    page.click(".labels summary")
    assert sorted(get_texts(page, ".labels tbody th")) == ["blue", "green"]
    widths = page.eval_on_selector_all(".clip img", "all => all.map(image => image.naturalWidth)")
    assert (widths, get_texts(page, ".audio .note")) == ([48] * 8, ["No image here."])
    assert all("<b>red 0.0" in text for text in get_texts(page, ".prediction"))

    other = train(tmp_path / "other", keywords=["green"], **options).folder
    with pytest.raises(DataError, match="different labels: only one has 'blue'"):
        evaluate_runs([run, other])
