"""Search, sorting, state and keyboard handling of the clip list."""

import pytest

from aac_datasets.base.tables import write_csv
from tests.report.browser_helpers import get_clip_names, get_status, get_texts, write_tone
from tests.report.run_directories import write_scored_run, write_trained_run


def search(page, query):
    page.fill("#search", query)
    return get_clip_names(page)


def get_state(page):
    values = [page.input_value(f"#{name}") for name in ("search", "field", "show", "sort")]
    page_number = page.locator(".pager input").first.input_value()
    return *values, page_number, get_status(page), get_clip_names(page)


def test_clip_list_searches_paginates_and_sorts(open_report, captions_csv):
    page = open_report(captions_csv)
    assert (get_status(page), get_clip_names(page)[:4]) == (
        "1-20 of 45",
        ["42.wav", "43.wav", "44.wav", "0.wav"],
    )
    for _ in range(3):
        page.get_by_text("Next").first.click(force=True)
    assert (get_status(page), get_clip_names(page)[-1]) == ("41-45 of 45", "41.wav")
    page.locator(".pager input").first.fill("2")
    page.keyboard.press("Enter")
    assert get_status(page) == "21-40 of 45"
    counts = {"CAR": 45, '"car"': 30, "roof car": 15, '"roof car"': 0, "(heavy": 15, ".*": 0}
    for query, count in (counts | {'"car roof"': 15, "44.w": 1, '""': 45, "\\ [": 0}).items():
        page.fill("#search", query)
        assert (f" of {count}" if count else "None found") in get_status(page), query
    page.get_by_role("button", name="rain 30").click()
    assert (get_status(page), get_texts(page, "mark")[:2]) == (
        "1-15 of 15 found among 45",
        ["Rain", "rain"],
    )
    page.fill("#search", "")
    for order, first in {"Longest first": "43", "Shortest first": "44", "Name": "0"}.items():
        page.select_option("#sort", order)
        assert get_clip_names(page)[0] == f"{first}.wav"


def test_keyboard_shortcuts_navigate_clip_list(open_report, captions_csv):
    page = open_report(captions_csv)
    page.keyboard.type("/.wav\n")
    assert page.input_value("#search") == ".wav"
    page.keyboard.type("jjk ")
    page.locator(".clip:nth-child(2) .spectrogram i[style]").wait_for()
    page.keyboard.type("j" * 19)
    assert (get_status(page), get_texts(page, ".clip:focus h3")) == ("21-40 of 45", ["17.wav"])
    page.keyboard.type("k")
    assert (get_status(page), get_texts(page, ".clip:focus h3")) == ("1-20 of 45", ["16.wav"])


def test_search_matches_from_word_start_in_every_script(open_report, tmp_path):
    captions = {
        "a": "A train passes",
        "b": "It is raining, non-stop",
        "c": "Un ÉTÉ pluvieux",
        "d": "un cafe\N{COMBINING ACUTE ACCENT} de\N{COMBINING ACUTE ACCENT}sert",
        "e": "外面下着大雨和wind声",
        "f": "犬がドアベルに吠える",
        "g": "มีฝนตกหนัก",
        "h": "Идёт дождь",
        "i": "बारिश हो रही है",
        "j": "صوت المطر",
        "k": "빗소리가 들린다",
    }
    write_csv(tmp_path / "clips.csv", ["file_name", "caption"], captions.items())
    page = open_report(tmp_path / "clips.csv")
    page.select_option("#field", "Captions")
    expected = {"rain": "b", "ain": "", '"rain"': "", "stop": "b", "sert": "", "té": ""}
    expected |= {"été": "c", "ete": "c", '"ete"': "", "café": "d", '"cafe"': "", "désert": "d"}
    expected |= {"大雨": "e", '"雨"': "e", '"wind"': "e", "ind": "", "ベル": "f", "ฝน": "g"}
    expected |= {"ДОЖД": "h", "ождь": "", "बारिश": "i", "रिश": "", "مطر": "j", "소리": "k"}
    assert {query: "".join(search(page, query)) for query in expected} == expected
    search(page, "cafe")
    assert get_texts(page, "mark") == ["café"]


def test_search_field_excludes_other_columns(open_report, tmp_path):
    names = ["01rain.wav", "HeavyRain.wav", "my_rain.wav", "train.wav"]
    rows = [*([name, "water falls"] for name in names), ["rain 2.wav", "Rain falls"]]
    write_csv(tmp_path / "clips.csv", ["file_name", "caption"], rows)
    page = open_report(tmp_path / "clips.csv")
    assert search(page, "rain") == [*names[:3], "rain 2.wav"]
    page.select_option("#field", "Captions")
    assert (get_clip_names(page), get_texts(page, "mark")) == (["rain 2.wav"], ["Rain"])
    page.select_option("#field", "File names")
    assert search(page, "falls") == []
    page.get_by_role("button", name="water 4").click()
    assert (page.input_value("#field"), get_clip_names(page)) == ("Captions", names)


def test_search_field_separates_predictions_from_references(open_report, tmp_path, root):
    write_scored_run(tmp_path / "run", root, first="a bell")
    page = open_report(tmp_path / "run")
    page.select_option("#field", "Predictions")
    assert search(page, "bell") == [" dog #1.wav"]
    page.select_option("#field", "References")
    assert get_clip_names(page) == ["<b>.wav"]


def test_search_counts_clotho_captions_and_page_fits_320_px(open_report, real_root):
    page = open_report("clotho:dev")
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.select_option("#field", "Captions")
    search(page, '"rain"')
    assert get_status(page) == "1-20 of 413 found among 3,839"


def test_state_survives_reload_and_back(open_report, captions_csv, tmp_path):
    page = open_report(captions_csv)
    default_state = get_state(page)
    search(page, '"car"')
    page.select_option("#field", "Captions")
    page.select_option("#show", "without audio (42)")
    page.select_option("#sort", "Name")
    page.get_by_text("Next").first.click()
    state = get_state(page)
    assert state[4:6] == ("2", "21-28 of 28 found among 45")
    page.reload()
    assert get_state(page) == state

    (tmp_path / "other.html").write_text("another page")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert get_state(page) == state

    page.get_by_role("link", name="Coverage").click()
    assert get_state(page) == state
    search(page, "a&b #c")
    page.reload()
    assert page.input_value("#search") == "a&b #c"
    page.go_back()
    page.locator(".clip").first.wait_for()
    assert get_state(page) == state

    page.goto(page.url.partition("?")[0] + "?sort=gone&show=gone&field=gone&page=x")
    assert get_state(page) == default_state


def test_sort_uses_unrounded_scores(open_report, tmp_path):
    run = write_trained_run(tmp_path / "run")
    run.write("scores.json", {"test.csv": {"stem": "test", "bleu_4": 0.1}})
    scores = {"a": 3e-9, "b": 0.123452, "c": 1e-13, "d": 0.123451, "e": 0}
    rows = [[name, "text", score] for name, score in scores.items()]
    write_csv(run.path / "results/test.csv", ["file_name", "caption_predicted", "bleu_4"], rows)
    page = open_report(run.path)
    assert get_clip_names(page) == list("bdace")
    page.select_option("#sort", "BLEU-4, lowest first")
    assert get_clip_names(page) == list("ecadb")
    assert get_texts(page, ".scores")[:2] == ["BLEU-4 0.000", "BLEU-4 1.0e-13"]


@pytest.mark.parametrize("control_x", [22, 185, 264], ids=["play", "timeline", "mute"])
def test_keyboard_shortcuts_work_after_click_on_player(open_report, tmp_path, control_x):
    for name in "ab":
        write_tone(tmp_path / f"audio/{name}.wav", 20, 8000)
    page = open_report(tmp_path / "audio")
    player = page.locator("audio").first
    player.evaluate("""(audio) => new Promise((resolve) => {
        window.controlUsed = new Promise((resolveUse) => ["play", "seeked", "volumechange"]
            .forEach((type) => audio.addEventListener(type, () => resolveUse(type))));
        audio.readyState ? resolve() : audio.addEventListener("loadedmetadata", resolve);
    })""")
    player.click(position={"x": control_x, "y": 17})
    assert page.evaluate("Promise.race([controlUsed, new Promise((r) => setTimeout(r, 9000))])")
    page.keyboard.press("j")
    assert get_texts(page, ".clip:focus-within h3") == ["b.wav"]
    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.id") == "search"
