"""The manual's examples run, and its links resolve. CONTRIBUTING.md lists the directives."""

import os
import re

import pytest

from aac_datasets.captioner.trainer import load_recipe
from tests.support.examples import ExampleRunner, has_same_examples, run_examples
from tests.support.pages import PAGES, PROJECT, get_anchors, iter_blocks, iter_links

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@each_page
def test_page_examples_run(page, request):
    run_examples(page, request)


@each_page
def test_page_links_resolve(page):
    broken = [
        f"{os.path.relpath(file, PROJECT)}#{anchor}"
        for file, anchor in iter_links(page)
        if not file.exists() or (anchor and anchor not in get_anchors(file))
    ]
    assert not broken


def test_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in iter_links(PAGES[0])}


def format_settings(settings, prefix=""):
    """Yield each setting's dotted name and its value, as the settings table prints it."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from format_settings(value, f"{name}.")
        elif value in (None, ()):
            yield prefix + name, "unset"
        else:
            text = ",".join(value) if isinstance(value, tuple) else str(value).lower()
            yield prefix + name, f"`{text}`"


def test_settings_table_matches_recipes():
    section = (PROJECT / "docs/recipes.md").read_text(encoding="utf-8").partition("## Settings")[2]
    rows = re.findall(r"^\| `(\S+)` \| .+? \| (\S+) \| (\S*) ?\|$", section, re.M)
    # The default recipe names no data, and does not load without any.
    default = load_recipe("default", {"train": "a.csv", "val": "b.csv"}).to_dict()
    default["data"] |= {"train": (), "val": ()}
    assert {name: value for name, value, _ in rows} == dict(format_settings(default))
    paper = dict(format_settings(load_recipe("cnext-clotho").to_dict()))
    assert {name: value or fallback for name, fallback, value in rows} == paper


def test_retrieval_settings_table_matches_recipe():
    section = (
        (PROJECT / "docs/retrieval.md").read_text(encoding="utf-8").partition("## Settings")[2]
    )
    settings = load_recipe("retrieval", {"train": "a.csv"}).to_dict()
    own = {name: settings[name] for name in ("epochs", "model", "optimizer", "augment", "scoring")}
    rows = re.findall(r"^\| `(\S+)` \| .+? \| (\S+) \|$", section, re.M)
    assert {name: value.lower() for name, value in rows} == dict(format_settings(own))


@pytest.mark.parametrize(
    "text",
    [
        "```sh\naac-datasets check --root nowhere\n```",
        "```python\nassert False\n```",
        "<!-- not run: a cluster -->\n```sh\nsrun aac-datasets embed clotho --no-such-flag\n```",
        "<!-- not run: a GPU -->\n```python\nfrom aac_datasets import Nothing\n```",
        "<!-- skip -->\n```sh\ntrue\n```",
    ],
)
def test_example_runner_rejects_wrong_example(text, tmp_path, cli, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises((AssertionError, ImportError)):
        ExampleRunner(page, cli, monkeypatch).run_block(next(iter_blocks(page)))


def test_example_runner_rejects_workers_without_main_guard(tmp_path, cli, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nimport multiprocessing\nworker = multiprocessing.Process(target=print)\n"
        "worker.start()\nworker.join()\nassert worker.exitcode == 0\n```"
    )
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match="bootstrapping phase"):
        ExampleRunner(page, cli, monkeypatch).run_block(next(iter_blocks(page)))


def test_has_same_examples_ignores_only_prose(tmp_path):
    page, other_page = tmp_path / "page.md", tmp_path / "other.md"
    page.write_text("```sh\ntrue\n```")
    assert not has_same_examples(page, other_page)
    for text, expected in {
        "Prose.\n\n```sh\ntrue\n```": True,
        "```sh\nfalse\n```": False,
        "<!-- not run: reason -->\n```sh\ntrue\n```": False,
    }.items():
        other_page.write_text(text)
        assert has_same_examples(page, other_page) == expected
