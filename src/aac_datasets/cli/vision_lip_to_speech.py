"""`aac-datasets vision lip-to-speech train`, `synthesize` and `evaluate`."""

import argparse
from types import SimpleNamespace

from aac_datasets.base.terminal import escape_field
from aac_datasets.cli import train
from aac_datasets.cli.arguments import (
    add_boolean_flag,
    add_device_argument,
    print_result,
)

_SPEC_HELP = "grid:SUBSET, a video, a directory of videos, or a CSV with the column file_name"
_METRIC_LABELS = {
    "stoi": "STOI",
    "estoi": "Extended STOI",
    "pesq": "PESQ",
    "mcd": "MCD, dB",
    "wer": "WER, %",
    "recordings_wer": "WER of the recordings, %",
}


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    help_texts = {
        "--recipe": "lip-to-speech (the default), lip-to-speech-published, or a TOML file",
        "--train": _SPEC_HELP,
        "--cache": "of the mouth crops (default: under ROOT/embeddings)",
        "--set": "change the recipe, as in: --set epochs=10 speaker_identity=true",
    } | dict.fromkeys(("--encoder", "--weights", "--init"), argparse.SUPPRESS)
    train.add_system_arguments(parser, "lip-to-speech", help_texts)
    add_boolean_flag(parser, "--cropped", "the videos show only the mouth", default=None)


def _run_train(args: argparse.Namespace) -> int:
    return train.run(args, {} if args.cropped is None else {"model.cropped": args.cropped})


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="VIDEOS", help=_SPEC_HELP)
    parser.add_argument("--model", required=True, metavar="RUN", help="a run of `train`")
    add_boolean_flag(
        parser, "--cropped", "the videos show only the mouth (default: detected)", default=None
    )
    add_device_argument(parser)


def _add_synthesize_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE|DIR",
        help="a .wav file; a .mp4, .mov, .mkv or .webm file, for the video with its new sound; or "
        "a directory, for a WAV file of each video",
    )
    parser.add_argument(
        "--speaker", default="", help="for a model with speaker identity (default: that column)"
    )
    add_boolean_flag(parser, "--force", "replace files that exist")


def _run_synthesize(args: argparse.Namespace) -> int:
    from aac_datasets.vision.lip_to_speech import synthesize

    names = "speaker", "cropped", "force", "root", "device"
    options = {name: getattr(args, name) for name in names}
    paths = list(map(str, synthesize(args.model, args.spec, args.out, **options)))
    print_result(args, {"files": paths}, "\n".join(map(escape_field, paths)))
    return 0


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("--out", metavar="DIR", help="for each clip's scores, speech and recording")
    add_boolean_flag(
        parser, "--shuffle-videos", "a control: score each recording against another video's speech"
    )


def _run_evaluate(args: argparse.Namespace) -> int:
    from aac_datasets.vision.lip_to_speech import evaluate

    names = "out", "cropped", "shuffle_videos", "root", "device"
    scores = evaluate(args.model, args.spec, **{n: getattr(args, n) for n in names}).to_dict()
    lines = [f"{args.spec}: {scores['clips']:,} clips, with 95% intervals", *scores["caveats"]]
    for name, (low, high) in scores["intervals"].items():
        lines.append(f"  {_METRIC_LABELS[name]:25}{scores[name]:7.3f}  ({low:.3f} to {high:.3f})")
    lines += [f"{name.upper()}: {method}." for name, method in scores["methods"].items()]
    print_result(args, scores, "\n".join(lines))
    return 0


COMMANDS = {
    "train": (
        "train on videos with sound, and score the test sets",
        SimpleNamespace(add_arguments=_add_train_arguments, run=_run_train),
    ),
    "synthesize": (
        "write the speech of a silent video, alone or as its sound",
        SimpleNamespace(add_arguments=_add_synthesize_arguments, run=_run_synthesize),
    ),
    "evaluate": (
        "measure STOI, extended STOI, PESQ, MCD and WER against the videos' own sound",
        SimpleNamespace(add_arguments=_add_evaluate_arguments, run=_run_evaluate),
    ),
}
