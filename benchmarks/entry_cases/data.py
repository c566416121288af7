"""Work that fetches or reads audio. A download's time includes that of the server."""

from torch.utils.data import DataLoader

from aac_datasets import AudioFolder
from aac_datasets.utils.collate import AdvancedCollate
from benchmarks.entry_cases.inputs import (
    Workload,
    make_audio_file,
    make_command,
    publish_audiocaps,
    register_case,
    write_captioned_clips,
    write_files,
)
from tests.support.corpora import Publisher
from tests.support.librispeech import publish_librispeech

_CLIPS = "clips of 10 s"


@register_case("download clotho", 100, "clips of 0.2 s")
def prepare_download_archive(count: int, publisher: Publisher) -> Workload:
    publisher.clotho("dev", {f"{n}.wav": make_audio_file(n, 0.2, 44100) for n in range(count)})
    return make_command("download clotho:dev")


def prepare_download_wavcaps(count: int, publisher: Publisher) -> Workload:
    clip = make_audio_file(0, 0.2, format="FLAC")
    durations = {str(number): 0.001 for number in range(count)}
    publisher.wavcaps("freesound", durations, audio={f"{id}.flac": clip for id in durations})
    return make_command("download wavcaps:freesound")


register_case("download wavcaps", 500, "clips of 0.2 s")(prepare_download_wavcaps)


@register_case("download, with all there", 500, "clips")
def prepare_download_again(count: int, publisher: Publisher) -> Workload:
    (workload := prepare_download_wavcaps(count, publisher))()
    return workload


@register_case("speech transcription download", 200, "utterances")
def prepare_download_speech(count: int, publisher: Publisher) -> Workload:
    clip, stem = make_audio_file(0, 0.2, 16000, "FLAC"), "LibriSpeech/dev-clean/84/121/84-121"
    members = {f"{stem}-{number:04}.flac": clip for number in range(count)}
    members[f"{stem}.trans.txt"] = b"".join(b"84-121-%04d DO\n" % n for n in range(count))
    publish_librispeech(publisher, "dev-clean", members)
    return make_command("speech transcription download dev-clean")


@register_case("import", 30, _CLIPS)
def prepare_import_directory(count: int, publisher: Publisher) -> Workload:
    publish_audiocaps(count, publisher)
    write_files("raw", ((f"Y{n:011}.wav", make_audio_file(n, 10, 44100)) for n in range(count)))
    return make_command("import audiocaps raw --subsets train")


@register_case("check", 100, _CLIPS)
def prepare_check(count: int, _: Publisher) -> Workload:
    write_captioned_clips("clips", count)
    return make_command("check clips")


@register_case("overlap by sound", 50, _CLIPS)
def prepare_overlap_by_sound(count: int, _: Publisher) -> Workload:
    write_captioned_clips("clips", count)
    return make_command("overlap clips --by audio --workers 1")


@register_case("an epoch of log_mel batches", 50, _CLIPS)
def prepare_epoch(count: int, _: Publisher) -> Workload:
    write_captioned_clips("clips", count)
    dataset = AudioFolder("clips/list.csv", log_mel="convnext", max_duration=30)
    loader = DataLoader(dataset, 32, collate_fn=AdvancedCollate({"audio": 0.0, "log_mel": 0.0}))
    return lambda: sum(1 for _ in loader)


@register_case("report SPEC", 50, _CLIPS)
def prepare_report(count: int, _: Publisher) -> Workload:
    write_captioned_clips("clips", count)
    return make_command("report clips/list.csv --out page.html")
