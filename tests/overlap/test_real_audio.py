import numpy as np
import scipy.signal

from aac_datasets.overlap.matching import find_matches
from benchmarks.overlap_copies import make_copies
from benchmarks.overlap_real import fingerprint_files, list_real_clips, read_mono


def test_find_matches_finds_every_transformed_copy(shared, ffmpeg, store, tmp_path):
    real = [clip for clip in list_real_clips(shared / "data") if not clip.held_out]
    clips = [clip for clip in real if clip.corpus == "esc10"][8::30] + real[160:162]
    copies = make_copies(clips, tmp_path / "copies", ffmpeg)
    matches = find_matches(
        fingerprint_files((clip.path for clip in clips), store, 1),
        fingerprint_files((copy.path for copy in copies), store, 1),
    ).sort_values("row_b")
    assert [clips[row] for row in matches["row_a"]] == [copy.original for copy in copies]
    assert np.allclose(matches["offset"], [copy.start for copy in copies], atol=1e-3)


def test_find_matches_pairs_only_duplicate_upload(shared, store):
    directories = [shared / "data/esc10" / name for name in ("002 - Rain", "010 - Fire crackling")]
    paths = sorted(path for directory in directories for path in directory.glob("[12]-*.ogg"))
    paths += sorted((shared / "data/fsdd").rglob("[0-3]_george_*.wav"))
    clips = fingerprint_files(paths, store, 1)
    matches = find_matches(clips, clips)
    assert len(paths) == 92
    assert [(paths[m.row_a].stem, paths[m.row_b].stem) for m in matches.itertuples()] == [
        ("2-28314-A", "2-30322-A"),
        ("2-28314-B", "2-30322-B"),
    ]


def test_find_matches_finds_high_pass_filtered_copy(shared, clips):
    samples = read_mono(shared / "data/clotho/audio/evaluation/Santa Motor.wav")
    filtered = scipy.signal.lfilter(*scipy.signal.butter(2, 100, "high", fs=8000), samples)
    assert len(find_matches(clips("a", [samples]), clips("b", [filtered[9001:49001]]))) == 1
