"""Mean AUPR of 67 keywords on 400 of Flickr8k's test images, against their prevalence.

The figure is CLIP's, zero-shot, with the default prompt. The taggers use their recipes unchanged,
on 500 training images, and 50 development images choose their checkpoints.
"""

from pathlib import Path

from aac_datasets.base.errors import DownloadError
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.vision import keywords
from benchmarks.harness import BenchmarkUnavailableError, Result, get_real_data_directory

CLIP, TRUNK = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K", "microsoft/resnet-50"
RECIPES = ("keywords", "keywords-gmlp")


def run(scratch: Path) -> Result:
    (scratch / "Flickr8k").symlink_to(get_real_data_directory() / "vision/flickr8k")
    try:
        for model in (CLIP, TRUNK):
            resolve_model_directory(model)
    except DownloadError as error:
        raise BenchmarkUnavailableError(str(error)) from error
    # With pool=1 the MLP averages the gMLP's cached grid, so that the trunk runs once.
    options = {"train": "flickr8k:train", "val": "flickr8k:dev", "encoder": f"hf:{TRUNK},pool=1"}
    runs = [keywords.train(scratch / name, name, root=scratch, **options) for name in RECIPES]
    models = [f"hf:{CLIP}", *(each.folder for each in runs)]
    results = keywords.evaluate("flickr8k:test", models, root=scratch)
    details = {
        Path(result.name).name: "{:.1f} ({:.1f} to {:.1f})".format(
            *(100 * value for value in (result.aupr, *result.interval))
        )
        for result in results
    }
    ours, baseline = 100 * results[0].aupr, 100 * results[0].prevalence
    return Result(ours, baseline, "% AUPR", True, details, has_peer=False)
