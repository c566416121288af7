import json
import os
import subprocess
import sys

from tests.support.pages import PROJECT


def test_verify_gpu_runs_on_cpu():
    command = [PROJECT / "scripts/verify-gpu", "--device", "cpu", "--json"]
    environment = os.environ | {"PYTHON": sys.executable}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=500)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert rows["tests"]["passed"] > 0
    assert all(rows[part]["ratio"] > 0 for part in ("embed_gpu", "train_gpu"))
    assert all(rows[f"{part} profile"]["top"] for part in ("embed_gpu", "train_gpu"))
