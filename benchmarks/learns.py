"""The fraction of unseen ESC-10 clips whose caption names their sound, and no other.

The default recipe trains on folds 1 to 3 with template-made captions. One recording of each class
is held out of those to choose the checkpoints, and fold 4 is only ever tested on. The baseline
trains the same way, on audio that is shuffled among the training captions.
"""

import random
import statistics
from pathlib import Path

from aac_datasets import Captioner, train
from benchmarks.harness import Result, get_real_data_directory
from tests.support import esc10

ENCODER = "hf:openai/whisper-tiny"


def run(scratch: Path) -> Result:
    training, validation = esc10.split_by_recording(
        esc10.list_clips(get_real_data_directory(), (1, 2, 3))
    )
    test = esc10.list_clips(get_real_data_directory(), (4,))
    random_order = random.Random(0)

    def train_captioner(
        name: str, styles: tuple[str, ...] = (), shuffled: bool = False
    ) -> Captioner:
        tables = {}
        for role, paths in {"train": training, "val": validation}.items():
            audio = random_order.sample(paths, len(paths)) if shuffled else None
            tables[role] = esc10.write_caption_csv(
                scratch / f"{name}-{role}.csv", paths, styles, audio
            )
        return Captioner.load(train(scratch / name, **tables, encoder=ENCODER, root=scratch).folder)

    def compute_accuracy(captions: list[str]) -> float:
        return statistics.fmean(
            map(esc10.mentions_only_class, captions, map(esc10.get_class_word, test))
        )

    ours = compute_accuracy(train_captioner("real").caption(test))
    baseline = compute_accuracy(train_captioner("shuffled", shuffled=True).caption(test))
    two_tasks, details = train_captioner("styles", esc10.STYLES), {"clips": len(test)}
    for style in esc10.STYLES:
        captions = two_tasks.caption(test, task=style)
        in_style = statistics.fmean(esc10.detect_style(caption) == style for caption in captions)
        details[f"task_{style}"] = {
            "in_that_style": in_style,
            "accuracy": compute_accuracy(captions),
        }
    return Result(ours, baseline, "accuracy on fold 4", True, details, has_peer=False)
