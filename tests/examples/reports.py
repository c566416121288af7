from pathlib import Path

from tests.report.run_directories import write_scored_run


def prepare(request):
    write_scored_run(Path("runs/mine"), request.getfixturevalue("tmp_path") / "test audio")
