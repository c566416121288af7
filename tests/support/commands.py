"""Run the command line as users do."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "aac_datasets"]


def run_command(*arguments, **options):
    """Run the command in a subprocess, and assert that it prints no traceback."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def start_command(*arguments, **options):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )
