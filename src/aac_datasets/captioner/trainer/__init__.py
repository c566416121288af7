"""Train a captioner from a recipe. `runs.CaptionerRuns` joins these modules to `recipes`."""

from aac_datasets.captioner.trainer.recipe import RECIPES, Recipe
from aac_datasets.recipes.api import train
from aac_datasets.recipes.files import load_recipe
from aac_datasets.recipes.runs import TrainResult
from aac_datasets.recipes.sweep import train_seeds, train_sweep

__all__ = ["RECIPES", "Recipe", "TrainResult", "load_recipe", "train", "train_seeds", "train_sweep"]
