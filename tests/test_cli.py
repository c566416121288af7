import json
import subprocess
import sys

import pytest

from aac_datasets.cli import check, download
from aac_datasets.cli.main import _parse_arguments, main
from tests.support.commands import run_command


def list_imported_modules(*arguments):
    script = (
        "import sys, contextlib; from aac_datasets.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(sys.argv[1:])\nprint(*sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, *map(str, arguments)], text=True
    )
    return set(output.splitlines()[-1].split())


@pytest.mark.parametrize(
    "command", "download check info import overlap embed train caption evaluate report demo".split()
)
def test_help_imports_no_large_library(command):
    assert not list_imported_modules(command, "--help") & {"torch", "numpy", "pandas", "requests"}


def test_download_and_check_run_without_torch(publish, root):
    publish.clotho()
    assert "torch" not in list_imported_modules("download", "--root", root, "clotho:dev")
    assert "torch" not in list_imported_modules("check", "--root", root)
    assert len(list(root.rglob("*.wav"))) == 4


def test_parser_accepts_0_7_command_line():
    arguments = "--root . --force T --verbose 2 clotho --subsets dev val --clean_archives no"
    args = _parse_arguments(download, "download", arguments.split())
    assert (args.corpus, args.subsets, args.verbose) == ("clotho", ["dev", "val"], 2)
    assert (args.force, args.clean_archives) == (True, False)


def test_parser_accepts_bare_flag_before_corpus():
    args = _parse_arguments(download, "download", ["--dry-run", "clotho", "--force"])
    assert (args.corpus, args.dry_run, args.force) == ("clotho", True, True)


@pytest.mark.parametrize(
    "arguments",
    [["--cookies", "my_file", "-4"], ["--cookies my_file -4"], ["--cookies my_file", "-4"]],
)
def test_parser_passes_dashed_options_to_yt_dlp(arguments):
    args = _parse_arguments(
        download, "download", ["audiocaps", "--ytdlp_opts", *arguments, "--max_workers", "3"]
    )
    assert (args.ytdlp_opts, args.max_workers) == (["--cookies", "my_file", "-4"], 3)


def test_info_prints_root_and_versions(cli):
    info_fields = json.loads(cli("info", "--root", "data").stdout)
    assert (info_fields["root"], info_fields["ffmpeg_path"], bool(info_fields["torch"])) == (
        "data",
        "ffmpeg",
        True,
    )


def test_download_refuses_file_as_root(cli, publish, tmp_path):
    publish.clotho()
    (tmp_path / "file").touch()
    result = cli("download", "--root", tmp_path / "file", "clotho:dev")
    assert (result.returncode, "Not a directory" in result.stderr) == (1, True)


def test_demo_runs_offline_twice(tmp_path, mirror):
    for _ in range(2):
        result = json.loads(run_command("demo", "--root", tmp_path, "--json").stdout)
        is_correct = [
            text.split()[1:3] == name.split()[:2] for name, text in result["captions"].items()
        ]
        assert sum(is_correct) >= 12  # of 18 clips, in nine kinds
        assert result["scores"]["clips"] == len(is_correct)
    assert ([path.name for path in tmp_path.iterdir()], mirror.requests) == (["demo"], [])


def test_main_stops_on_interrupt_in_finalizer():
    script = """
import signal, time
from aac_datasets.cli import info, main

class InterruptedFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def run(args):
    InterruptedFinalizer()
    time.sleep(30)
    return 0

info.run = run
raise SystemExit(main.main(["info"]))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (130, False)


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("search clips --query rain --model A --model B", "--model"),
        ("embed clips --encoder=logmel --encoder cnn14", "--encoder"),
        ("download clotho --force --force false", "--force"),
        ("info --root a --root b", "--root"),
        ("speech transcription train --out a --out b", "--out"),
    ],
)
def test_parser_refuses_conflicting_repeated_option(capsys, arguments, option):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert f"argument {option}: takes one value" in capsys.readouterr().err


def test_parser_accumulates_repeated_list_option():
    arguments = ["--datasets", "clotho", "--root", "a", "--datasets", "macs", "--root", "a"]
    args = _parse_arguments(check, "check", arguments)
    assert (args.datasets, args.root) == (["clotho", "macs"], "a")
