"""Write run directories in the format of the trainers, without training."""

from aac_datasets.base.tables import write_csv
from aac_datasets.metrics import Scorer
from aac_datasets.training.run_directory import FORMAT_VERSION, RunFolder, write_json
from tests.report.browser_helpers import (
    MARKUP,
    write_tone,
)

LOG = """epoch,updates,rate,train_loss,val_loss,val_cider_d,seconds
1,5,0.1,3,,,1
2,10,0.05,2,2.5,0.25,4
"""
REFERENCES = [["a dog barks twice", MARKUP[0]], ["rain falls on a roof"], ["a bell rings loudly"]]
NAMES = [" dog #1.wav", "100% rain.wav", "<b>.wav"]


def write_started_run(directory, kind="captioner", log=LOG, settings=None, **facts):
    description = {"kind": kind, "settings": settings or {"note": MARKUP[1]}, "facts": facts}
    write_json(directory / "run.json", {"format_version": FORMAT_VERSION} | description)
    if log:
        (directory / "log.csv").write_text(log)
    return RunFolder.open(directory)


def write_trained_run(directory, select_by="cider_d", **options):
    run = write_started_run(directory, **options)
    run.write("training.json", {"best_epochs": [2], "select_by": select_by, "best_score": 0.25})
    return run


def write_scored_run(directory, root, test="mine.csv", first="a dog barks", **labels):
    run, candidates = (
        write_trained_run(directory, root=str(root)),
        [first, "rain falls on a roof", MARKUP[1]],
    )
    scores = Scorer(REFERENCES, names=NAMES).score(candidates)
    audio = [write_tone(root / name, 0.5 + index) for index, name in enumerate(NAMES)]
    header = "file_name audio caption_predicted cider_d reference_1 reference_2".split()
    rows = zip(NAMES, audio, candidates, scores.per_clip["cider_d"], REFERENCES, strict=True)
    write_csv(directory / "results/test.csv", header, [[*row[:-1], *row[-1]] for row in rows])
    run.write("scores.json", {test: {"stem": "test"} | scores.to_dict() | labels})
    return scores
