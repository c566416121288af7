"""`aac-datasets demo`: run the main workflow on a synthetic corpus."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from aac_datasets.base.environment import expand_path
from aac_datasets.cli.arguments import print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Files go to a temporary directory or, with --root, are kept in ROOT/demo."


def run(args: argparse.Namespace) -> int:
    # Never the root itself, where synthetic clips could be mistaken for Clotho's.
    with tempfile.TemporaryDirectory(prefix="aac_datasets-") as temporary_directory:
        result = _run_workflow(
            expand_path(args.root) / "demo" if args.root else Path(temporary_directory)
        )
    scores = result["scores"]
    lines = [
        f"Downloaded {result['clips']} synthetic clips with templated captions, embedded them "
        "with `logmel`, and trained a captioner. On held-out clips:",
        *(f"  {name}: {text}" for name, text in list(result["captions"].items())[::2]),
        ", ".join(f"{name} {scores[name]:.3f}" for name in scores["intervals"]),
        f"The report is {result['page']}" if args.root else "With --root DIR, the report is kept.",
        "With the real data:",
        "  aac-datasets-download --root data clotho",
        "  aac-datasets train --root data --recipe dcase2024 --out runs/clotho",
    ]
    print_result(args, result if args.root else result | {"page": None}, "\n".join(lines))
    return 0


def _run_workflow(root: Path) -> dict[str, Any]:
    from aac_datasets import Captioner, Clotho, evaluate, train, write_report
    from aac_datasets.demo import serve_synthetic_clotho

    run, page = root / "run", root / "report.html"
    with serve_synthetic_clotho():
        datasets = [Clotho(root, name, download=True, verbose=0) for name in ("dev", "val", "eval")]
        specs = {"train": "clotho:dev", "val": "clotho:val", "test": "clotho:eval"}
        train(run, encoder="logmel", root=root, settings=specs)
        predictions = Captioner.load(run, root=root).caption_clips("clotho:eval")
        captions = {caption.file_name: caption.text for caption in predictions}
        scores = evaluate(captions, "clotho:eval", root=root).to_dict()
        write_report(run, page, root=root)
    return {
        "clips": sum(map(len, datasets)),
        "captions": captions,
        "scores": scores,
        "page": str(page),
    }
