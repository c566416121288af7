"""Work with a network. Weights are synthetic, and networks small where that is said."""

import math
from pathlib import Path

from torch.utils.data import DataLoader

from aac_datasets import AudioFolder, train
from aac_datasets.cache import embed
from aac_datasets.captioner import Captioner
from aac_datasets.encoders import load_encoder
from aac_datasets.utils.collate import AdvancedCollate
from aac_datasets.vision import lip_to_speech
from benchmarks.entry_cases.inputs import (
    Workload,
    make_command,
    register_case,
    write_captioned_clips,
)
from tests.support.caption_corpus import write_feature_clips
from tests.support.captioner import write_run
from tests.support.corpora import Publisher
from tests.support.emotion_corpus import write_emotion_corpus
from tests.support.golden import write_convnext_checkpoint
from tests.support.images import write_clip, write_image_corpus
from tests.support.lip_videos import write_mouth_set
from tests.support.retrieval import (
    SOUND_PAIRS,
    get_training_options,
    train_retriever,
    write_sound_clips,
)
from tests.support.speech_corpus import write_speech_corpus, write_whisper

_CLIPS = "clips of 10 s"
_MOUTHS = "videos of 1.2 s"
_TRAIN = "train --out run --encoder logmel --set epochs=1 --train train/list.csv --val val/list.csv"
_SPEECH = "--model whisper --train train.csv --val val.csv --test test.csv --set epochs=1"
_EMOTION = "speech emotion train corpus --out grid --heads gru32 --workers 1 --set epochs=2"


@register_case("embed, with convnext", 3, _CLIPS, warm_up=1)
def prepare_embed_convnext(count: int, _: Publisher) -> Workload:
    write_captioned_clips("clips", count)
    return make_command(f"embed clips --weights {write_convnext_checkpoint(Path())}")


@register_case("embed, with logmel", 50, _CLIPS)
def prepare_embed_logmel(count: int, _: Publisher) -> Workload:
    write_captioned_clips("clips", count)
    return make_command("embed clips --encoder logmel")


@register_case("embed, with precomputed", 1000, "arrays of 128 values per frame")
def prepare_embed_precomputed(count: int, _: Publisher) -> Workload:
    write_feature_clips(Path("arrays.csv"), count, dim=128)
    return make_command("embed arrays.csv --encoder precomputed")


@register_case("open a cache and read an epoch", 300, "clips of 0.5 s")
def prepare_cached_epoch(count: int, _: Publisher) -> Workload:
    write_captioned_clips("clips", count, 0.5)
    cache_directory, collate = (
        embed("clips", encoder="logmel").folder,
        AdvancedCollate({"embedding": 0.0}),
    )
    return lambda: list(
        DataLoader(AudioFolder("clips", embeddings=cache_directory), 64, collate_fn=collate)
    )


def _prepare_training(count: int, held_out: int) -> Workload:
    write_captioned_clips("train", count, 2)
    write_captioned_clips("val", held_out, 2, first=count)
    return make_command(_TRAIN)


@register_case("train, one epoch of the default recipe", 50, "clips of 2 s", warm_up=10)
def prepare_train(count: int, _: Publisher) -> Workload:
    return _prepare_training(count, count // 5)


@register_case("report RUN", 50, "predictions", warm_up=10)
def prepare_report_run(count: int, _: Publisher) -> Workload:
    _prepare_training(10, count)()
    return make_command("report run --out page.html")


def _write_captioner_and_clips(count: int) -> None:
    write_captioned_clips("clips", count)
    write_run(Path("run"), load_encoder("logmel").identity)


@register_case("caption, with a small network", 30, _CLIPS)
def prepare_caption(count: int, _: Publisher) -> Workload:
    _write_captioner_and_clips(count)
    return make_command("caption --model run clips --out captions.csv")


@register_case("caption --decoding rerank, with two models", 30, _CLIPS)
def prepare_caption_rerank(count: int, _: Publisher) -> Workload:
    _write_captioner_and_clips(count)
    options = "--decoding rerank --num-candidates 5 --out candidates.csv"
    return make_command(f"caption --model run --model run clips {options}")


@register_case("Captioner.caption_windows()", 60, "seconds of audio")
def prepare_caption_windows(count: int, _: Publisher) -> Workload:
    _write_captioner_and_clips(0)
    write_captioned_clips("long", 1, count)
    return lambda: Captioner.load("run").caption_windows("long/1.wav", 10)


def _train_retriever_and_write_clips(count: int) -> None:
    train_retriever(Path().resolve(), "run", epochs=1)
    write_sound_clips(Path("clips.csv"), math.ceil(count / len(SOUND_PAIRS)))


@register_case("train --recipe retrieval, with a toy text model", 150, "arrays", warm_up=15)
def prepare_train_retrieval(count: int, _: Publisher) -> Workload:
    options = get_training_options(Path().resolve(), epochs=1)
    options["train"] = write_sound_clips(Path("clips.csv"), math.ceil(count / len(SOUND_PAIRS)))
    return lambda: train("run", **options)


@register_case("search, with indexing, likewise", 300, "arrays")
def prepare_search(count: int, _: Publisher) -> Workload:
    _train_retriever_and_write_clips(count)
    return make_command("search --model run clips --query dog --index index")


@register_case("evaluate a retrieval run, likewise", 60, "arrays")
def prepare_evaluate_retrieval(count: int, _: Publisher) -> Workload:
    _train_retriever_and_write_clips(count)
    return make_command("evaluate run --references clips.csv")


@register_case("speech emotion train", 20, "turns in each of 4 recordings")
def prepare_emotion_train(count: int, _: Publisher) -> Workload:
    write_emotion_corpus(Path("corpus"), (2, 1, 1), count)
    return make_command(f"{_EMOTION} plots=0")


@register_case("speech emotion predict", 100, "turns")
def prepare_emotion_predict(count: int, _: Publisher) -> Workload:
    write_emotion_corpus(Path("corpus"), (2, 1, 1), 4)
    make_command(f"{_EMOTION} plots=0 --features logmel")()
    write_emotion_corpus(Path("new"), (1, 0, 0), count)
    return make_command(
        "speech emotion predict new/audio/train_1.wav --model grid --feature logmel"
    )


def _write_whisper_and_utterances(count: int) -> None:
    write_whisper(Path("whisper"))
    held_out = max(2, count // 5)
    write_speech_corpus(Path(), (("train", count), ("val", held_out), ("test", held_out)))


@register_case("speech transcription train, with a toy Whisper", 20, "utterances")
def prepare_transcription_train(count: int, _: Publisher) -> Workload:
    _write_whisper_and_utterances(count)
    return make_command(f"speech transcription train --out run {_SPEECH}")


@register_case("speech transcription table, likewise", 5, "utterances")
def prepare_transcription_table(count: int, _: Publisher) -> Workload:
    _write_whisper_and_utterances(count)
    return make_command(f"speech transcription table --out runs {_SPEECH}")


@register_case("speech transcription evaluate, likewise", 20, "utterances")
def prepare_transcription_evaluate(count: int, _: Publisher) -> Workload:
    _write_whisper_and_utterances(count)
    return make_command("speech transcription evaluate --model whisper train.csv")


@register_case("speech transcription transcribe, likewise", 20, "utterances")
def prepare_transcribe(count: int, _: Publisher) -> Workload:
    _write_whisper_and_utterances(count)
    return make_command("speech transcription transcribe --model whisper train.csv")


def _write_images(count: int) -> str:
    held_out = max(3, count // 5)
    write_image_corpus(Path(), (("train", count), ("dev", held_out), ("test", held_out)))
    return f"hf:{write_clip(Path('clip'))}"


@register_case("vision keywords predict, with a toy CLIP", 100, "images")
def prepare_keywords_predict(count: int, _: Publisher) -> Workload:
    return make_command(f"vision keywords predict train --model {_write_images(count)} --out o.csv")


@register_case("vision keywords evaluate, likewise", 100, "images")
def prepare_keywords_evaluate(count: int, _: Publisher) -> Workload:
    return make_command(f"vision keywords evaluate train.csv --model {_write_images(count)}")


@register_case("vision keywords train, likewise", 100, "images")
def prepare_keywords_train(count: int, _: Publisher) -> Workload:
    return make_command(
        "vision keywords train --out run --train train.csv --val dev.csv --test test.csv "
        f"--encoder {_write_images(count)} --set epochs=2"
    )


def _write_mouths(count: int) -> None:
    write_mouth_set(Path("train"), range(count))
    write_mouth_set(Path("val"), range(count, count + 2))


def _train_lip_model(count: int) -> None:
    _write_mouths(count)
    settings = {"epochs": 1, "channels": 4}
    lip_to_speech.train("run", train="train.csv", val="val.csv", cropped=True, settings=settings)


@register_case("vision lip-to-speech train, with a toy network", 10, _MOUTHS)
def prepare_lips_train(count: int, _: Publisher) -> Workload:
    _write_mouths(count)
    return make_command(
        "vision lip-to-speech train --out run --train train.csv --val val.csv --cropped "
        "--set epochs=1 channels=4"
    )


@register_case("vision lip-to-speech synthesize, likewise", 5, _MOUTHS)
def prepare_lips_synthesize(count: int, _: Publisher) -> Workload:
    _train_lip_model(count)
    return make_command("vision lip-to-speech synthesize train --model run --out speech")


@register_case("vision lip-to-speech evaluate, likewise", 5, _MOUTHS)
def prepare_lips_evaluate(count: int, _: Publisher) -> Workload:
    _train_lip_model(count)
    return make_command("vision lip-to-speech evaluate train.csv --model run")
