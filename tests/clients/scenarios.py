"""The calls that published clients make, written so that they also run on aac-datasets 0.7.0.

`python scenarios.py NAME ROOT` prints the results of one scenario as JSON. No scenario downloads.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import aac_datasets
from aac_datasets.datasets import functional
from aac_datasets.datasets.audiocaps import AudioCaps, AudioCapsCard
from aac_datasets.datasets.clotho import Clotho, ClothoCard
from aac_datasets.datasets.macs import MACS, MACSCard
from aac_datasets.datasets.wavcaps import WavCaps, WavCapsCard
from aac_datasets.utils import audioset_mapping

# Not CITATION, DESCRIPTION and HOMEPAGE, whose text differs.
CARD_ATTRIBUTES = {
    AudioCapsCard: "VERSIONS DEFAULT_VERSION CAPTIONS_PER_AUDIO",
    ClothoCard: "VERSIONS DEFAULT_VERSION CAPTIONS_PER_AUDIO SAMPLE_RATE N_CHANNELS",
    MACSCard: "SAMPLE_RATE N_CHANNELS MIN_CAPTIONS_PER_AUDIO MAX_CAPTIONS_PER_AUDIO",
    WavCapsCard: "SAMPLE_RATE CAPTIONS_PER_AUDIO REPO_ID DEFAULT_REVISION SOURCES EXPECTED_SIZES",
}
COMMON_CARD_ATTRIBUTES = (
    "SUBSETS DEFAULT_SUBSET NAME PRETTY_NAME LANGUAGE LANGUAGE_DETAILS ANNOTATIONS_CREATORS "
    "SIZE_CATEGORIES TASK_CATEGORIES"
)


def open_datasets(root):
    return {
        "audiocaps": AudioCaps(root, "val", with_tags=True, ffmpeg_path="ffmpeg"),
        "clotho": Clotho(root, "dev", version="v2.1"),
        "macs": MACS(root, subset="full", clean_archives=False),
        "wavcaps": WavCaps(root, "audioset_no_audiocaps_v1", hf_cache_dir=None),
    }


def load_silence(dataset, index):
    """A replacement for `audio` whose length depends on the row's path."""
    return torch.zeros(1, len(Path(dataset.at(index, "fpath")).name))


def load_fixed_metadata(dataset, index):
    return SimpleNamespace(sample_rate=8000, num_frames=4000 * (index + 1), num_channels=1)


def run_retrieval_baseline(root):
    """Replace the audio loader and its metadata, then read items through a Subset."""
    results = {}
    datasets = open_datasets(root) | {"flat": Clotho(root=root, subset="dev", flat_captions=True)}
    for name, dataset in datasets.items():
        dataset.transform = lambda item: item | {"frames": item["audio"].shape[-1]}
        dataset.add_online_column("audio", load_silence, True)
        dataset.add_online_column("audio_metadata", load_fixed_metadata, True)
        paths = dataset.raw_data["fpath"]
        subset = torch.utils.data.Subset(dataset, [len(paths) - 1, 0])
        results[name] = {"paths": paths, "items": [subset[0], subset[1]]}
    return results


def run_conette_prepare(root):
    """Read whole columns, single cells and audio metadata with `at`."""
    Clotho.FORCE_PREPARE_DATA = MACS.CLEAN_ARCHIVES = False
    results = {}
    for name, dataset in open_datasets(root).items():
        metadata = dataset.at(1, "audio_metadata")
        results[name] = {
            "length": len(dataset),
            "column_names": sorted(dataset.column_names),
            "item": dataset.at(-1),
            "captions": dataset.at(slice(None), "captions"),
            "rows": dataset.at([1, 0], ["fname", "index"]),
            "paths": dataset[:2, "fpath"],
            "metadata": [metadata.sample_rate, metadata.num_frames, metadata.num_channels],
        }
    del Clotho.FORCE_PREPARE_DATA, MACS.CLEAN_ARCHIVES
    return results


def run_scripts(root):
    """Use the default root, `load_dataset`, the load functions and AudioSet's classes."""
    aac_datasets.set_default_root(root)
    try:
        dataset = aac_datasets.load_dataset("Clotho", subset="dev")
        names = ("captions", "fpath", "audio", "sr", "unknown")
        class_directory = Path(root, "AUDIOCAPS")
        return {
            "root": aac_datasets.get_default_root(),
            "card": dataset.CARD.NAME,
            "has_raw_column": list(map(dataset.has_raw_column, names)),
            "has_post_column": list(map(dataset.has_post_column, names)),
            "audiocaps": functional.load_audiocaps_dataset(None, "val"),
            "audiocaps_tags": functional.load_audiocaps_dataset(None, "val", with_tags=True),
            "clotho": functional.load_clotho_dataset(),
            "macs": functional.load_macs_dataset(),
            "wavcaps": {
                subset: functional.load_wavcaps_dataset(subset=subset)
                for subset in ("as", "sb", "as_noac", "audioset_no_audiocaps")
            },
            "classes": [
                audioset_mapping.load_audioset_mapping(offline=True, cache_path=class_directory),
                audioset_mapping.load_audioset_mapping("mid", "index", True, class_directory),
                audioset_mapping.load_audioset_name_to_idx(True, class_directory),
            ],
        }
    finally:
        aac_datasets.set_default_root(None)


def read_cards(root):
    return {
        card.__name__: {
            name: getattr(card, name) for name in f"{COMMON_CARD_ATTRIBUTES} {names}".split()
        }
        for card, names in CARD_ATTRIBUTES.items()
    }


SCENARIOS = {
    "retrieval_baseline": run_retrieval_baseline,
    "conette_prepare": run_conette_prepare,
    "scripts": run_scripts,
    "cards": read_cards,
}


def run_scenario(name, root):
    """Return the results of a scenario as one line of JSON, without the path of `root`."""

    def summarize_tensor(tensor):
        return [str(tensor.dtype), list(tensor.shape), round(tensor.double().abs().sum().item(), 3)]

    text = json.dumps(SCENARIOS[name](root), default=summarize_tensor, sort_keys=True)
    return text.replace(root, "ROOT")


if __name__ == "__main__":
    scenario_name, root_path = sys.argv[1:]
    if scenario_name != "cards":  # 0.7 compares the number of files with the published one
        for source in WavCapsCard.EXPECTED_SIZES:
            files = Path(root_path, "WavCaps/Audio", source).glob("*")
            WavCapsCard.EXPECTED_SIZES[source] = len(list(files))
    print(run_scenario(scenario_name, root_path))
