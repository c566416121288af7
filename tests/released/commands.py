"""The commands that wrote `stored/`, and an in-process `python -m aac_datasets`."""

import io
import json
import runpy
import sys
from contextlib import redirect_stdout
from unittest import mock

# Each takes `--out DIRECTORY`. Paths are relative to a copy of `stored/`.
TRAIN_COMMANDS = {
    "captioner": "train --root root --train tones/train.csv --val tones/val.csv"
    " --test tones/test.csv --set encoder=logmel epochs=12 width=16 heads=2 layers=1"
    " feedforward=16 batch_size=4 max_tokens=6 learning_rate=0.02 average=2",
    "emotion": "speech emotion train ratings --root root --features logmel tfidf --heads gru8"
    " --targets arousal --workers 1 --set epochs=4 plots=0",
    "transcription": "speech transcription train --root root --model whisper"
    " --train words/train.csv --val words/val.csv --test words/test.csv"
    " --set epochs=30 batch_size=3 rate=0.01 average=2 beam=2 encoder.frozen=true",
}


def run_command(command, expected_status=0):
    """Run `aac-datasets COMMAND --json`, assert its exit status and return the parsed stdout."""
    stdout, status = io.StringIO(), 0
    argv = ["aac-datasets", *command.split(), "--json"]
    with mock.patch.object(sys, "argv", argv), redirect_stdout(stdout):
        try:
            runpy.run_module("aac_datasets", run_name="__main__")
        except SystemExit as system_exit:
            status = system_exit.code or 0
    assert status == expected_status, f"{command}: exit status {status}\n{stdout.getvalue()}"
    return json.loads(stdout.getvalue() or "null")
