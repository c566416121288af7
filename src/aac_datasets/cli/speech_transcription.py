"""`aac-datasets speech transcription`."""

import argparse
from types import SimpleNamespace
from typing import Any

from aac_datasets.base.environment import expand_path
from aac_datasets.base.files import check_output_path
from aac_datasets.cli.arguments import (
    add_boolean_flag,
    add_device_argument,
    add_set_argument,
    parse_positive_int,
    print_on_rank_zero,
    print_result,
)
from aac_datasets.cli.signals import handle_sigterm

_SPEC_HELP = (
    "librispeech:SUBSET, flickr8k:SUBSET, or a CSV of file_name, text and optionally start, end"
)


def _add_download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subsets", nargs="+", metavar="SUBSET", help="such as dev-clean")


def _run_download(args: argparse.Namespace) -> int:
    from aac_datasets.speech.transcription import download_librispeech

    counts = download_librispeech(*args.subsets, root=args.root)
    lines = (f"librispeech:{subset}: {count:,} utterances." for subset, count in counts.items())
    print_result(args, counts, "\n".join(lines))
    return 0


def _add_training_arguments(parser: argparse.ArgumentParser) -> None:
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--out", required=True, metavar="DIR", help="the same command resumes it")
    parser.add_argument("--train", required=True, metavar="SPEC", help=_SPEC_HELP, **repeatable)
    parser.add_argument(
        "--val", required=True, metavar="SPEC", help="selects checkpoints", **repeatable
    )
    parser.add_argument("--test", metavar="SPEC", help="scored at the end", **repeatable)
    parser.add_argument(
        "--model", help="a Whisper Hub id or directory (default: openai/whisper-small)"
    )
    parser.add_argument("--recipe", metavar="FILE", help="settings, in TOML")
    add_set_argument(parser, "such as epochs=10 encoder.frozen=true")
    add_device_argument(parser)


def _get_training_options(args: argparse.Namespace) -> dict[str, Any]:
    from dataclasses import asdict

    from aac_datasets.base.config import apply_overrides, parse_assignments, read_toml
    from aac_datasets.speech.transcription.config import TranscriptionConfig

    settings = TranscriptionConfig()
    if args.recipe:
        settings = apply_overrides(settings, read_toml(expand_path(args.recipe)), args.recipe)
    model = {"model": args.model} if args.model else {}
    settings = apply_overrides(settings, model | parse_assignments(args.set), "--set")
    options = {name: getattr(args, name) for name in ("train", "val", "test", "root", "device")}
    return options | {"settings": asdict(settings)}


@handle_sigterm()
def _run_train(args: argparse.Namespace) -> int:
    from aac_datasets.speech.transcription import train

    run = train(args.out, **_get_training_options(args))
    scores, count = run.scores(), run.facts["trainable_parameters"]
    lines = [f"{run.path}: {count:,} parameters trained."]
    lines += [_format_score(spec, score) for spec, score in scores.items()]
    print_on_rank_zero(
        args,
        {"run": str(run.path), "trainable_parameters": count, "scores": scores},
        "\n".join(lines),
    )
    return 0


@handle_sigterm()
def _run_table(args: argparse.Namespace) -> int:
    from aac_datasets.speech.transcription import transfer_table

    rows = transfer_table(args.out, **_get_training_options(args))
    lines = [
        f"{'Encoder':21}{'Decoder':21}{'Trainable':>13}{'WER, %':>8}{'95% interval':>17}  Test"
    ]
    for row in rows:
        interval = f"{row['low']:.1f} to {row['high']:.1f}"
        lines.append(
            f"{row['encoder']:21}{row['decoder']:21}{row['trainable_parameters']:13,}"
            f"{row['wer']:8.1f}{interval:>17}  {row['test']}"
        )
    lines += dict.fromkeys(f"{row['test']}: {text}" for row in rows for text in row["caveats"])
    print_on_rank_zero(args, rows, "\n".join(lines))
    return 0


def _format_score(spec: str, score: dict[str, Any]) -> str:
    low, high = score["intervals"]["wer"]
    note = f" ({score['tokenization']})" if "tokenization" in score else ""
    return (
        f"{spec}: WER {score['wer']:.1f}% (95% interval {low:.1f} to {high:.1f}), "
        f"{score['errors']:,} errors in {score['words']:,} words{note}."
    ) + "".join(f"\n  {caveat}" for caveat in score.get("caveats", ()))


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a run, or a Whisper Hub id or directory")
    parser.add_argument("--language", help="such as en (default: the model's, else detected)")
    parser.add_argument(
        "--beam", type=parse_positive_int, metavar="N", help="default: the run's, else 5"
    )
    parser.add_argument("--out", metavar="CSV", help="a file with a row for each clip")
    add_boolean_flag(parser, "--force", "replace --out if it exists")
    add_device_argument(parser)


def _get_model_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"language": args.language, "beam": args.beam, "device": args.device}


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help=_SPEC_HELP)
    _add_model_arguments(parser)


def _run_evaluate(args: argparse.Namespace) -> int:
    from aac_datasets.speech.transcription import evaluate

    out = args.out and check_output_path(args.out, args.force)
    evaluation = evaluate(args.model, args.spec, root=args.root, **_get_model_options(args))
    score = evaluation.to_dict()
    print_result(args, score, _format_score(args.spec, score))
    if out:
        evaluation.write_per_clip(out)
    return 0


def _add_transcribe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="audio, a directory, or a SPEC")
    _add_model_arguments(parser)


def _run_transcribe(args: argparse.Namespace) -> int:
    from aac_datasets.base.tables import write_csv
    from aac_datasets.speech.transcription import Transcriber, read_speech
    from aac_datasets.speech.transcription.data import get_audio_clips

    out = args.out and check_output_path(args.out, args.force)
    tables = [read_speech(spec, root=args.root) for spec in args.files]
    clips = [clip for table in tables for clip in get_audio_clips(table)]
    errors: dict[int, str] = {}
    transcriber = Transcriber.load(args.model, **_get_model_options(args))
    texts = transcriber.transcribe_clips(clips, errors).texts
    rows = [
        (path, start, duration and round(start + duration, 6), text)
        for index, ((path, start, duration), text) in enumerate(zip(clips, texts, strict=True))
        if index not in errors
    ]
    header = ("file_name", "start", "end", "text")
    records = [dict(zip(header, row, strict=True)) for row in rows]
    lines = (f"{path}{f' at {start:g} s' * bool(start)}\t{text}" for path, start, _, text in rows)
    print_result(args, {"clips": records, "skipped": list(errors.values())}, "\n".join(lines))
    if out:
        write_csv(out, header, rows)
    return int(bool(errors))


COMMANDS = {
    name: (summary, SimpleNamespace(add_arguments=add_arguments, run=run))
    for name, summary, add_arguments, run in (
        ("download", "fetch subsets of LibriSpeech", _add_download_arguments, _run_download),
        (
            "train",
            "fine-tune Whisper, and score it on the test sets",
            _add_training_arguments,
            _run_train,
        ),
        (
            "table",
            "compare frozen, fine-tuned and random components",
            _add_training_arguments,
            _run_table,
        ),
        ("evaluate", "measure a model's word error rate", _add_evaluate_arguments, _run_evaluate),
        (
            "transcribe",
            "turn audio of any length into text",
            _add_transcribe_arguments,
            _run_transcribe,
        ),
    )
}
