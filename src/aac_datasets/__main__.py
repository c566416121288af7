from aac_datasets.cli.main import run_program

raise SystemExit(run_program())
