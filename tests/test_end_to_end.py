"""Real Clotho clips from a mirror to scored captions, by a wheel installed outside the checkout.

The wheel runs with no ffmpeg program on its PATH.
"""

import json
import subprocess
from functools import partial

import torch

from aac_datasets.audio import read_audio
from aac_datasets.encoders import load_encoder
from tests.support.archives import make_7z
from tests.support.golden import publish_checkpoint, write_convnext_checkpoint
from tests.support.installed import get_installation
from tests.support.real_data import build_clotho_csv, read_clotho_clips

SPLITS = {"val": "validation", "eval": "evaluation"}
TRAINING_SCRIPT = """
import shutil, sys, torch, aac_datasets
from aac_datasets import Clotho
from aac_datasets.utils.collate import AdvancedCollate

assert aac_datasets.__file__.startswith(sys.prefix), aac_datasets.__file__
assert shutil.which("ffmpeg") is None and shutil.which("ffprobe") is None
seen = {}
for subset in ("val", "eval"):
    dataset = Clotho("data", subset, embeddings=sys.argv[1])
    collate = AdvancedCollate({"embedding": 0.0})
    for batch in torch.utils.data.DataLoader(dataset, 4, True, num_workers=2, collate_fn=collate):
        for at, name in enumerate(batch["fname"]):
            frames = batch["embedding"][at, : batch["embedding_lengths"][at]]
            seen[subset, name] = frames.clone(), batch["captions"][at]
torch.save(seen, "seen.pt")
"""


def test_wheel_runs_main_job_without_ffmpeg(shared, publish, ffmpeg, tmp_path, tmp_path_factory):
    clips = {}
    for subset, directory in SPLITS.items():
        audio = read_clotho_clips(shared / "data", directory)
        clips |= {(subset, name): content for name, content in audio.items()}
        for kind in ("captions", "metadata"):
            content = build_clotho_csv(shared / "data", kind, directory, audio)
            publish.file("clotho", f"{kind}_{directory}.csv", content)
        members = {f"{directory}/{name}": content for name, content in audio.items()}
        publish.file("clotho", f"audio_{directory}.7z", make_7z(members))
    weights = write_convnext_checkpoint(tmp_path)
    publish_checkpoint(publish, "convnext", weights)
    installed = get_installation(tmp_path_factory.getbasetemp())
    run = partial(installed.run, cwd=tmp_path, system_programs=False)

    run("aac-datasets-download", "--root", "data", "clotho", "--subsets", *SPLITS)
    assert "16 of 16 clips" in run("aac-datasets-check", "--root", "data")
    report = json.loads(
        run("aac-datasets", "embed", "--root", "data", "clotho:val", "clotho:eval", "--json")
    )
    run("python", "-c", TRAINING_SCRIPT, report["folder"])
    assert str(installed.directory) in json.loads(run("aac-datasets-info"))["package_path"]
    assert "AudioSet" in run(
        "aac-datasets", "download", "audioset", "--dry-run", "--download-audio", "no"
    )

    seen = torch.load(tmp_path / "seen.pt")
    assert (seen.keys(), report["embedded"]) == (clips.keys(), 25)
    for key, (frames, captions) in seen.items():
        samples_at_32k = -(-(len(clips[key]) - 44) // 2 * 32000 // 44100)
        assert frames.shape == ((samples_at_32k // 320 + 9) // 32, 768)
        assert len(captions) == 5
    (tmp_path / "one.wav").write_bytes(clips["eval", "Santa Motor.wav"])
    samples, info = read_audio(tmp_path / "one.wav")
    alone = load_encoder("convnext", weights=weights).embed(
        torch.from_numpy(samples), info.sample_rate
    )
    assert torch.allclose(seen["eval", "Santa Motor.wav"][0], alone, atol=1e-4)

    # As on a GPU node, which has only the metadata and the cache.
    for directory in [*tmp_path.glob("data/CLOTHO*/clotho_audio_files"), tmp_path / "data/weights"]:
        directory.rename(tmp_path / directory.name)
    sets = "--train clotho:val --val clotho:eval --set epochs=2".split()
    run("aac-datasets", "train", "--root", "data", "--out", "run", *sets)
    (tmp_path / "weights").rename(tmp_path / "data/weights")
    for codec in ("alac", "aac"):
        command = [ffmpeg, "-v", "error", "-i", "one.wav", "-c:a", codec, f"{codec}.m4a"]
        subprocess.run(command, cwd=tmp_path, check=True)
    arguments = "--root data --model run one.wav alac.m4a aac.m4a --json".split()
    rows = json.loads(run("aac-datasets", "caption", *arguments))
    captions = {row["file_name"]: row["caption_predicted"] for row in rows}
    assert captions["alac.m4a"] == captions["one.wav"]  # lossless
    assert captions["aac.m4a"]
    predictions = tmp_path / "run/predictions/clotho-eval.csv"
    assert f"Santa Motor.wav,{captions['one.wav']}" in predictions.read_text().splitlines()
    references = "--root data --references clotho:eval --json".split()
    scores = json.loads(run("aac-datasets", "evaluate", predictions, *references))
    recorded = json.loads((tmp_path / "run/scores.json").read_text())["clotho:eval"]
    assert (scores["clips"], scores["clip_list_hash"]) == (9, recorded["clip_list_hash"])
    run("aac-datasets", "report", "--root", "data", "run", "--out", "run.html")
    assert "Santa Motor.wav" in (tmp_path / "run.html").read_text(encoding="utf-8")
