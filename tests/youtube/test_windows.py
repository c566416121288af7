"""Windows-specific behavior that can be simulated on other platforms."""

import subprocess
import sys

import pytest

from aac_datasets.cli.download import preprocess_argv
from aac_datasets.fetch.youtube.subprocesses import Deadline, run_program


@pytest.mark.parametrize(
    ("platform", "text", "expected"),
    [
        ("win32", r"--cookies C:\Users\me\c.txt", ["--cookies", r"C:\Users\me\c.txt"]),
        ("win32", r'-P "C:\My Files\" -v', ["-P", "C:\\My Files\\", "-v"]),
        ("win32", r"-P \\server\share\ -v", ["-P", "\\\\server\\share\\", "-v"]),
        ("linux", r"--cookies C:\Users\me\#c.txt", ["--cookies", r"C:\Users\me\#c.txt"]),
        (
            "linux",
            r"--cookies my\ cookies.txt -u 'a b'",
            ["--cookies", "my cookies.txt", "-u", "a b"],
        ),
    ],
)
def test_ytdlp_opts_keep_path_backslashes(monkeypatch, platform, text, expected):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        arguments = preprocess_argv(["--ytdlp-opts", text], [])
    assert [argument.removeprefix("--ytdlp-opts=") for argument in arguments] == expected


def test_ytdlp_opts_with_unclosed_quote_is_usage_error(cli, root):
    result = cli("download", "--root", root, "audiocaps", "--ytdlp-opts", "-p 'hunter22")
    assert result.returncode == 2
    assert "No closing quotation" in result.stderr
    assert "hunter22" not in result.stderr


def test_run_program_sees_stderr_without_timeout_output(monkeypatch):
    monkeypatch.setattr(
        subprocess.TimeoutExpired, "stderr", property(lambda _: None, lambda *_: 0), raising=False
    )
    source = "import sys, time; print('broken', file=sys.stderr, flush=True); time.sleep(600)"
    command = [sys.executable, "-IS", "-c", source]
    result = run_program("child", command, Deadline(30), has_failed=lambda log: "broken" in log)
    assert (result.returncode != 0, result.stderr) == (True, "broken\n")
