import pandas as pd
import pytest
import soundfile

from aac_datasets import train
from aac_datasets.base.tables import write_csv
from tests.report.browser_helpers import (
    MARKUP,
    PLAY_SCRIPT,
    get_clip_names,
    get_status,
    get_text,
    get_texts,
)
from tests.support.caption_corpus import write_clips
from tests.support.retrieval import RETRIEVAL_SETTINGS
from tests.support.text_models import save_text_model


def test_retrieval_page_lists_queries_with_playable_hits(tmp_path, root, open_report):
    write_clips(tmp_path / "test.csv", 6)
    queries = ["a low tone", "a high tone", *MARKUP[:2], "a low hum", "a high beep"]
    rows = [[f"test-{index}.wav", query] for index, query in enumerate(queries)]
    write_csv(tmp_path / "test.csv", ["file_name", "caption"], rows)
    settings = RETRIEVAL_SETTINGS | {"text_model": save_text_model(tmp_path / "bert")}
    sets = {"train": write_clips(tmp_path / "train.csv", 12), "test": tmp_path / "test.csv"}
    result = train(
        tmp_path / "run", "retrieval", **sets, encoder="logmel", settings=settings, root=root
    )
    hits = pd.read_csv(next(iter(result.predictions.values())))

    page = open_report(result.folder)
    assert "mAP@10 on" in get_text(page, ".tiles")
    assert (get_status(page), get_clip_names(page)) == ("1-5 of 6", queries[:5])
    expected_names = hits.filter(like="hit_").iloc[0].tolist()
    assert get_texts(page, ".clip:first-child .hits .name") == expected_names
    assert expected_names[hits["rank"][0] - 1] == "test-0.wav"
    assert get_texts(page, ".clip:first-child .relevant .name") == ["test-0.wav"]
    played = [
        hit.evaluate(PLAY_SCRIPT) for hit in page.locator(".clip:first-child .hits > li").all()
    ]
    durations = [soundfile.info(tmp_path / name).duration for name in expected_names]
    assert [duration for _, duration in played] == pytest.approx(durations, abs=0.01)
    page.fill("#search", "beep")
    assert get_clip_names(page) == ["a high beep"]
