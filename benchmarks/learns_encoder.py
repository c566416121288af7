"""The accuracy of `learns` with whisper-tiny's last two layers trained, against the frozen encoder.

The default recipe trains on the folds of `learns`, with the frozen encoder and a window of 6 s,
which holds any clip. Two runs continue from that one for the same number of epochs: ours with the
layers unfrozen, and a control with them frozen. The baseline is the better of the frozen runs.
No setting was searched for, and fold 4 is only ever tested on.
"""

import csv
import statistics
import time
from pathlib import Path
from typing import Any

from aac_datasets import train
from benchmarks.harness import Result, get_real_data_directory
from tests.support import esc10

ENCODER = "hf:openai/whisper-tiny,window=6"
SETTINGS: dict[str, dict[str, Any]] = {
    "frozen": {},
    "frozen_continued": {"epochs": 6},
    "tuned": {"epochs": 6, "unfrozen_stages": 2, "encoder_rate": 5e-5},
}


def run(scratch: Path) -> Result:
    data_directory = get_real_data_directory()
    training, validation = esc10.split_by_recording(esc10.list_clips(data_directory, (1, 2, 3)))
    test = esc10.list_clips(data_directory, (4,))
    tables = {
        role: esc10.write_caption_csv(scratch / f"{role}.csv", paths)
        for role, paths in {"train": training, "val": validation, "test": test}.items()
    }
    details: dict[str, Any] = {"clips": len(test)}
    for name, settings in SETTINGS.items():
        start = time.process_time()
        origin = {"init": scratch / "frozen"} if settings else {"encoder": ENCODER}
        result = train(scratch / name, **tables, **origin, settings=settings, root=scratch)
        (predictions_path,) = result.predictions.values()
        with predictions_path.open(newline="", encoding="utf-8") as file:
            _, *rows = csv.reader(file)
        hits = [
            esc10.mentions_only_class(caption, esc10.get_class_word(Path(file_name)))
            for file_name, caption in rows
        ]
        details[name] = {
            "accuracy": statistics.fmean(hits),
            "validation_loss": result.outcome.best_score,
            "processor_seconds": round(time.process_time() - start),
        }
    baseline = max(details[name]["accuracy"] for name in SETTINGS if name != "tuned")
    ours = details["tuned"]["accuracy"]
    return Result(ours, baseline, "accuracy on fold 4", True, details, has_peer=False)
