import csv
from dataclasses import dataclass

import numpy as np
import pytest


@dataclass(frozen=True)
class GoldenScores:
    """CoNeTTE's captions of Clotho's evaluation split, with their published scores."""

    rows: list

    def get_texts(self, column):
        return [row[column] for row in self.rows]

    def get_scores(self, column):
        return np.array(self.get_texts(column), dtype=float)

    @property
    def references(self):
        return [[row[f"reference_{n}"] for n in range(1, 6)] for row in self.rows]


@pytest.fixture(scope="session")
def golden(shared):
    with (shared / "golden" / "clotho_eval_scores.csv").open(encoding="utf-8", newline="") as file:
        return GoldenScores(list(csv.DictReader(file)))
