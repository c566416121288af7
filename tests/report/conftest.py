import pytest
from playwright.sync_api import sync_playwright

from aac_datasets.base.tables import write_csv
from aac_datasets.report import write_report
from tests.report.browser_helpers import write_tone

_CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
).split()


# Module scope: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser):
    """Open a file. A script error, a dialog or a network request fails the test."""
    page, errors = browser.new_page(), []
    page.set_default_timeout(20_000)
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on(
        "console", lambda message: "Security Policy" in message.text and errors.append(message.text)
    )
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url),
    )

    def navigate(path):
        page.goto(path.as_uri())
        return page

    yield navigate
    page.close()
    assert not errors


@pytest.fixture
def open_report(open_page, tmp_path, root):
    """Write the page of a SPEC or a run, and open it."""

    def write_and_open(subject, **options):
        out = tmp_path / "pages #1/page.html"
        return open_page(write_report(subject, out, **{"root": root} | options).path)

    return write_and_open


@pytest.fixture
def captions_csv(tmp_path):
    """45 clips, of which the last three have audio."""
    captions = ["A car passes.", "Someone carries a (heavy) box", "Rain on a CAR roof, rain"]
    rows = [[f"{number}.wav", captions[number % 3]] for number in range(45)]
    for number in (42, 43, 44):
        write_tone(tmp_path / f"mine/{number}.wav", 2 + (number + 1) % 3)
    write_csv(tmp_path / "mine/clips.csv", ["file_name", "caption"], rows)
    return tmp_path / "mine/clips.csv"
