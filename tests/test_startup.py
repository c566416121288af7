"""What a command's process imports, and how it exits."""

import json
import subprocess
import sys

from aac_datasets.encoders import load_encoder
from tests.support.caption_corpus import write_clips
from tests.support.captioner import write_run
from tests.support.retrieval import train_retriever

SLOW_MODULES = {"transformers", "torch._dynamo", "sympy", "sklearn", "matplotlib", "py7zr"}
SLOW_MODULES |= {"joblib", "scipy.fft", "scipy.sparse", "scipy.special"}
# In one process, since importing torch takes longer than all of the commands.
RUN_COMMANDS = """
import json, sys
from aac_datasets.cli.main import main

modules = {}
for command in sys.argv[1:]:
    assert main(command.split()) == 0, command
    modules[command] = list(sys.modules)
print(json.dumps(modules))
"""


def test_model_commands_import_no_unused_library(tmp_path):
    train_retriever(tmp_path, "retriever", epochs=1)
    write_run(tmp_path / "captioner", load_encoder("logmel").identity)
    write_clips(tmp_path / "clips.csv", 2)
    commands = [
        "embed clips.csv --encoder logmel",
        "caption --model captioner clips.csv --out captions.csv",
        "evaluate captions.csv --references clips.csv",
        "search --model retriever test --query dog",
        "evaluate retriever --references test.csv",
    ]
    output = subprocess.check_output([sys.executable, "-c", RUN_COMMANDS, *commands], cwd=tmp_path)
    modules = json.loads(output.splitlines()[-1])
    imported = {command: SLOW_MODULES.intersection(modules[command]) for command in commands}
    assert imported == {command: set() for command in commands}


def test_run_program_finalizes_reference_cycle():
    script = """
from aac_datasets.cli import info, main

class Resource:
    def __del__(self):
        print("finalized")

def run(args):
    cycle = [Resource()]
    cycle.append(cycle)
    return 3

info.run = run
raise SystemExit(main.run_program("info"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, "finalized\n")
