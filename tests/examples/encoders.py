from pathlib import Path

from tests.support.corpora import csv_bytes


def prepare(request):
    """All of AudioSet's classes, where the other pages need only two."""
    rows = [["index", "mid", "display_name"], *([n, f"/m/{n}", f"Class {n}"] for n in range(527))]
    Path("data/AUDIOCAPS/class_labels_indices.csv").write_bytes(csv_bytes(rows))
