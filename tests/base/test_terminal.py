import logging
import sys

import pytest

from aac_datasets.base.progress import create_progress_bar, set_verbosity
from aac_datasets.base.terminal import escape_field, escape_output, escape_text
from tests.support.commands import run_command

NAME = "a\x1b[2J\x07\x08\x9b\u202e\u2066b.wav"
ESCAPED_NAME = r"a\x1b[2J\x07\x08\x9b\u202e\u2066b.wav"


def test_escape_text_keeps_layout_and_scripts():
    text = "caf\u00e9\t\u05e9\u05dc\u05d5\u05dd \u0dc1\u0dca\u200d\u0dbb\u0dd3\nC:\\x"
    assert escape_text(text) == text
    assert escape_text(f"{NAME}\r") == rf"{ESCAPED_NAME}\r"
    assert escape_field("a\tb\nc") == r"a\tb\nc"


def test_escape_output_covers_logs_and_lets_bars_redraw(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("aac_datasets"), "propagate", False)
    with (
        escape_output(),
        set_verbosity(1),
        create_progress_bar(NAME, 2),
        create_progress_bar("inner", 2) as bar,
    ):
        bar.set_postfix_str(NAME)
        logging.getLogger("aac_datasets.test").warning("\r%s is empty", NAME)
        print(f"\r{NAME}")
    stdout, stderr = capsys.readouterr()
    assert stdout == f"\\r{ESCAPED_NAME}\n"
    assert f"\\r{ESCAPED_NAME} is empty" in stderr
    assert f"\r{ESCAPED_NAME}:" in stderr
    assert stderr.count("\x1b") == stderr.count("\x1b[A") > 0


def test_escape_output_covers_traceback(capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(KeyError) as raised, escape_output():
        raise KeyError from OSError(NAME)
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert f"OSError: {ESCAPED_NAME}" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["check", "."], ["check", f"absent/{NAME}"], ["info", NAME]])
def test_command_escapes_file_name(tmp_path, arguments):
    (tmp_path / NAME).write_bytes(b"no audio")
    result = run_command(*arguments, cwd=tmp_path, encoding="utf-8")
    output = result.stdout + result.stderr
    assert ESCAPED_NAME in output
    assert not set(output) & set("\x1b\x07\x08\x9b\u202e\u2066")
