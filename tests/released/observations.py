"""Functions that read a copy of `stored/` in the working directory and return JSON values.

`generate.py` records their results under afe6d4c in `expected.json`, and the tests compare them
with the current results. They use only the command line and names from afe6d4c's documentation.
"""

import csv
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from aac_datasets import MACS, AudioCaps, AudioFolder, Captioner, Clotho, WavCaps, compare
from aac_datasets.speech import emotion
from aac_datasets.speech.transcription import Transcriber
from aac_datasets.training import RunFolder
from tests.released.commands import TRAIN_COMMANDS, run_command

DATASETS = {
    "audiocaps:val": partial(AudioCaps, "root", "val", with_tags=True),
    "clotho:dev": partial(Clotho, "root", "dev"),
    "macs": partial(MACS, "root", "full"),
    "wavcaps:soundbible": partial(WavCaps, "root", "soundbible"),
    "recordings": partial(AudioFolder, "recordings"),
    "tones/test.csv": partial(AudioFolder, "tones/test.csv"),
}
AUDIO_DIRECTORIES = {
    "audiocaps:val": "root/AUDIOCAPS/audio_32000Hz/val",
    "clotho:dev": "root/CLOTHO_v2.1/clotho_audio_files/development",
    "macs": "root/MACS/audio",
    "wavcaps:soundbible": "root/WavCaps/Audio/SoundBible",
    "tones/test.csv": "tones",
}
RUN_DIRECTORIES = {
    "captioner": "captioner",
    "emotion": "emotion/runs/arousal_logmel_gru8",
    "transcription": "transcription",
}


def omit_keys(value, *keys):
    """Return a JSON value without these keys, at any depth."""
    if isinstance(value, dict):
        return {key: omit_keys(item, *keys) for key, item in value.items() if key not in keys}
    return [omit_keys(item, *keys) for item in value] if isinstance(value, list) else value


def describe_frames(frames):
    """Return the shape and an exact digest: stored frames involve no arithmetic."""
    array = np.ascontiguousarray(frames)
    return {"shape": array.shape, "sha256": hashlib.sha256(array.tobytes()).hexdigest()}


def read_items(spec):
    dataset, items = DATASETS[spec](), []
    for index in range(len(dataset)):
        item = dict(dataset[index])
        audio = item.pop("audio").double()
        samples = audio[:, :: audio.shape[1] // 4].flatten().tolist()
        item["audio"] = {"shape": audio.shape, "norm": audio.norm().item(), "samples": samples}
        items.append(item)
    # The subset of a user's directory is its absolute path.
    items = omit_keys(items, "subset") if Path(spec).exists() else items
    return {"items": items, "clip_list_hash": dataset.clip_list_hash}


def read_frames(spec, cache="root/embeddings/logmel"):
    dataset = DATASETS[spec](embeddings=cache)
    rows = range(len(dataset))
    return {dataset[row, "fname"]: describe_frames(dataset[row, "embedding"]) for row in rows}


def read_frames_without_audio(spec):
    for path in Path(AUDIO_DIRECTORIES[spec]).iterdir():
        if path.suffix != ".csv":
            path.unlink()
    return read_frames(spec)


def repeat_embed(spec):
    report = run_command(f"embed --root root --encoder logmel {spec}")
    counts = {key: report[key] for key in ("embedded", "already_cached", "skipped")}
    return counts | {"frames": read_frames(spec)}


def repeat_download(arguments):
    return omit_keys(run_command(f"download --root root {arguments}"), "free_bytes")


def check_root_without_one_clip():
    Path(AUDIO_DIRECTORIES["clotho:dev"], "-dash.wav").unlink()
    subsets = run_command("check --root root", expected_status=1)["subsets"]
    return {subset["name"]: [subset["present"], len(subset["problems"])] for subset in subsets}


def find_pairs(*specs, by):
    pairs = compare(*specs, root="root", by=by).pairs
    return omit_keys(json.loads(pairs.to_json(orient="records")), "subset_a", "subset_b")


def read_run(trainer, state="finished"):
    run = RunFolder.open(f"{state}/{RUN_DIRECTORIES[trainer]}")
    # Later versions may add caveats, and digest the test clips differently.
    return omit_keys({"scores": run.scores(), "log": run.log()}, "caveats", "test_clips")


def repeat_train(trainer, state):
    """Run the command that made the run. The stored epochs keep their logged seconds."""
    stored_epoch_count = len(read_run(trainer, state)["log"])
    result = run_command(f"{TRAIN_COMMANDS[trainer]} --out {state}/{trainer}")
    run = read_run(trainer, state)
    run["log"][stored_epoch_count:] = omit_keys(run["log"][stored_epoch_count:], "seconds")
    return run | {"result": omit_keys(result, "seconds", "caveats", "test_clips")}


def caption_clips():
    shutil.rmtree("root/embeddings")
    files = sorted(map(str, Path("tones").glob("test-*.wav")))
    return {
        "command": run_command("caption --root root --model finished/captioner tones/test.csv"),
        "python": Captioner.load("finished/captioner").caption(files),
    }


def evaluate_predictions():
    predictions = "finished/captioner/predictions/test.csv"
    return run_command(f"evaluate {predictions} --references tones/test.csv")


def predict_emotion():
    table = emotion.predict(
        "finished/emotion", "ratings/audio/test_1.wav", transcript="ratings/transcripts/test_1.csv"
    )
    return table[::5].to_dict("list")


def transcribe_clips():
    model = "finished/transcription"
    return {
        "command": run_command(f"speech transcription evaluate words/test.csv --model {model}"),
        "python": Transcriber.load(model).transcribe([f"words/test{n}.wav" for n in range(3)]),
    }


def write_page(subject, texts):
    """Return the report's clip counts, and whether the page contains each of `texts`."""
    report = run_command(f"report {subject} --root root --out page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    counts = {key: report[key] for key in ("clips", "listed", "unreadable")}
    return counts | {"contains": {text: text in page for text in texts}}


def read_emotion_table():
    run_command(f"{TRAIN_COMMANDS['emotion']} --out finished/emotion")
    with Path("finished/emotion/splits.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


OBSERVATIONS = {
    **{f"items-{spec}": partial(read_items, spec) for spec in DATASETS},
    **{f"frames-{spec}": partial(read_frames, spec) for spec in DATASETS},
    **{
        f"frames-no-audio-{spec}": partial(read_frames_without_audio, spec)
        for spec in AUDIO_DIRECTORIES
    },
    **{f"embed-{spec}": partial(repeat_embed, spec) for spec in DATASETS},
    "frames-float16": partial(read_frames, "recordings", "float16_cache"),
    "download-audiocaps": partial(repeat_download, "audiocaps --subsets val"),
    "download-clotho": partial(repeat_download, "clotho --subsets dev eval"),
    "download-macs": partial(repeat_download, "macs"),
    "download-wavcaps": partial(repeat_download, "wavcaps --subsets soundbible"),
    "check": partial(run_command, "check --root root"),
    "check-missing-clip": check_root_without_one_clip,
    "pairs-by-id": partial(find_pairs, "clotho:dev", "clotho:eval", by="id"),
    "pairs-by-audio": partial(find_pairs, "recordings", "excerpts", by="audio"),
    **{f"run-{trainer}": partial(read_run, trainer) for trainer in TRAIN_COMMANDS},
    **{
        f"train-{state}-{trainer}": partial(repeat_train, trainer, state)
        for state in ("finished", "interrupted")
        for trainer in TRAIN_COMMANDS
    },
    "captions": caption_clips,
    "caption-scores": evaluate_predictions,
    "emotion-predictions": predict_emotion,
    "emotion-splits": read_emotion_table,
    "transcriptions": transcribe_clips,
    "page-dataset": partial(write_page, "clotho:dev", ["same name.wav says 4"]),
    "page-captioner": partial(write_page, "finished/captioner", ["test-3.wav", "a high tone"]),
    "page-interrupted": partial(write_page, "interrupted/captioner", ["logmel"]),
    "page-emotion": partial(write_page, "finished/emotion", ["tfidf", "0.333"]),
    "page-transcription": partial(write_page, "finished/transcription", ["test2.wav"]),
}
