"""Run a page's code blocks. The package's own commands run in this process, for speed."""

import ast
import glob
import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from tests.support.pages import iter_blocks
from tests.support.workspace import enter_workspace

_PACKAGE_COMMAND = re.compile(r"(?:^|\s)(?:-m aac_datasets|aac-datasets(?:-(\w+))?)(?=\s|$)(.*)")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.S)
_SETUP_COMMAND = re.compile(
    r"(\w+=\S* )*(python -m )?(pip|uv|git|pytest|venv|scripts/\w+|\.ci/run|cd|tensorboard)\b"
)
_LAUNCHERS = ("torchrun", "srun", "sbatch")
_STARTS_WORKERS = re.compile(r"num_workers\s*=\s*(?!0)\w|multiprocessing|__main__")
_RUN_UNDER_SPAWN = """
import multiprocessing, runpy, sys
multiprocessing.set_start_method("spawn")
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def run_examples(page, request, spawn_workers=True):
    """Run every block of a page in a new workspace.

    Args:
        page: Path of a Markdown file. `tests/examples/<its stem>.py` may add to the workspace.
        request: pytest's fixture.
        spawn_workers: Run a block that starts worker processes as a separate script, under the
            spawn start method. Otherwise it runs in this process, like the other blocks.
    """
    enter_workspace(request)
    module = f"tests.examples.{page.stem.lower().replace('-', '_')}"
    if find_spec(module):
        import_module(module).prepare(request)
    cli, monkeypatch = map(request.getfixturevalue, ("cli", "monkeypatch"))
    runner = ExampleRunner(page, cli, monkeypatch, spawn_workers)
    for block in iter_blocks(page):
        runner.run_block(block)


def has_same_examples(page, other_page):
    """Return whether `other_page` exists, and running it does the same as running `page`."""

    def list_examples(path):
        return [vars(block) | {"line": None} for block in iter_blocks(path)]

    return other_page.exists() and list_examples(page) == list_examples(other_page)


class ExampleRunner:
    def __init__(self, page, cli, monkeypatch, spawn_workers=True):
        self._spawn_workers = spawn_workers
        self._page, self._cli, self._monkeypatch = page, cli, monkeypatch
        self._variables = {"__name__": "__main__"}

    def run_block(self, block):
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.code, encoding="utf-8")
        should_run = not (block.not_run or block.file)
        if block.language == "python":
            self._run_python(block, should_run)
        elif block.language in ("sh", "bash"):
            for line in block.code.replace("\\\n", " ").splitlines():
                self._run_shell_line(re.sub(r"(^|\s)#.*", "", line).strip(), block, should_run)

    def _run_python(self, block, should_run):
        # Padded, so that a traceback gives the page's line numbers.
        source = "\n" * (block.line - 1) + block.code
        if should_run and self._spawn_workers and _STARTS_WORKERS.search(source):
            self._run_script(source)
            return
        tree = ast.parse(source, self._page)
        if not should_run:
            tree.body = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
        exec(compile(tree, self._page, "exec"), self._variables)

    def _run_script(self, source):
        Path("example.py").write_text(source, encoding="utf-8")
        command = [sys.executable, "-c", _RUN_UNDER_SPAWN, "example.py"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, f"{self._page.name}\n{result.stderr}"

    def _run_shell_line(self, line, block, should_run):
        if not line or _SETUP_COMMAND.match(line):
            return
        if should_run and line.startswith("export "):
            for word in _split_arguments(line)[1:]:
                self._monkeypatch.setenv(*word.split("=", 1))
        elif command_match := _PACKAGE_COMMAND.search(line):
            before = _split_arguments(line[: command_match.start()])
            is_direct = should_run and not any(word in _LAUNCHERS for word in before)
            variables = dict(match.groups() for match in map(_ASSIGNMENT.match, before) if match)
            command = f"{command_match[1] or ''} {command_match[2]}"
            if is_direct:
                with mock.patch.dict(os.environ, variables):
                    self._run_command(command, block)
            else:  # a script's variables stand for numbers, as in --shard $SLURM_PROCID/4
                with mock.patch("aac_datasets.cli.main._run_command", return_value=0):
                    self._run_command(
                        re.sub(r"\$\w+|\$\{.*?\}|\$\(\(?.*?\)\)?", "1", command), block
                    )
        elif should_run:
            subprocess.run(["bash", "-ec", line], check=True, capture_output=True)

    def _run_command(self, command, block):
        command, *redirection = re.split(r"\s+(?=[|>])", command, maxsplit=1)
        result = self._cli(*_split_arguments(command + block.extra_arguments))
        location = f"{self._page.name}:{block.line}: aac-datasets {command.strip()}"
        assert result.returncode == 0, f"{location}\n{result.stdout}{result.stderr}"
        if redirection and result.stdout:
            script = ["bash", "-ec", f"cat {redirection[0]}"]
            subprocess.run(script, input=result.stdout, text=True, check=True, capture_output=True)


def _split_arguments(line):
    words = (os.path.expanduser(os.path.expandvars(word)) for word in shlex.split(line))  # noqa: PTH111
    return [name for word in words for name in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
