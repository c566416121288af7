"""A synthetic emotion corpus whose ratings are determined by its words, and not by its pauses.

The audio is white noise whose amplitude increases with arousal.
"""

import numpy as np
import soundfile

from aac_datasets.base.tables import write_csv

# (arousal, valence) -> words. The last three of each can be reserved for the test split.
WORDS = {
    (0.6, -0.6): "rage colère panique terreur violence guerre fureur horreur haine",
    (0.6, 0.6): "fête victoire passion triomphe joie aventure euphorie célébration enthousiasme",
    (-0.6, -0.6): "ennui tristesse fatigue solitude deuil chagrin lassitude mélancolie regret",
    (-0.6, 0.6): "calme paix repos douceur sommeil confort sérénité tranquillité détente",
}
_TEMPLATES = ("Quelle {}, quelle {} !", "C'est {} et {}.", "{}, oui, {}...", "{} et encore {}")
_SAMPLE_RATE = 8000


def write_emotion_corpus(directory, counts=(4, 2, 2), segment_count=12, unseen_words=False, seed=0):
    """Write audio/, transcripts/ and ratings/, with `counts` train, dev and test recordings."""
    (directory / "audio").mkdir(parents=True)
    for split_index, (split, count) in enumerate(
        zip(("train", "dev", "test"), counts, strict=True)
    ):
        disjoint = slice(-3, None) if split == "test" else slice(-3)
        selected = disjoint if unseen_words else slice(None)
        vocabularies = [words.split()[selected] for words in WORDS.values()]
        for number in range(1, count + 1):
            rng = np.random.default_rng([seed, split_index, number])
            _write_recording(directory, f"{split}_{number}", vocabularies, segment_count, rng)
    return directory


def write_lexicon(path):
    rows = [(word, *values) for values, words in WORDS.items() for word in words.split()]
    write_csv(path, ("word", "arousal", "valence"), rows)
    return path


def _write_recording(directory, name, vocabularies, segment_count, rng):
    segments, knots, end = [], [], 0
    for _ in range(segment_count):
        emotion_index = rng.integers(len(WORDS))
        start = round(end + rng.uniform(0.1, 0.5), 2)
        end = round(start + rng.uniform(1, 2), 2)
        words = rng.choice(vocabularies[emotion_index], 2, replace=False)
        segments.append((start, end, rng.choice(_TEMPLATES).format(*words)))
        knots += [(time, *list(WORDS)[emotion_index]) for time in (start, end)]
    write_csv(directory / "transcripts" / f"{name}.csv", ("start", "end", "text"), segments)
    knot_times, *targets = zip(*knots, strict=True)
    times = np.arange(0, end, 0.04).round(2)
    ratings = np.column_stack([times, *(np.interp(times, knot_times, v) for v in targets)])
    header = ("time", "arousal", "valence")
    write_csv(directory / "ratings" / f"{name}.csv", header, ratings.round(4).tolist())
    sample_times = np.arange(int(end * _SAMPLE_RATE)) / _SAMPLE_RATE
    amplitude = 0.03 * 4 ** np.interp(sample_times, knot_times, targets[0])
    soundfile.write(directory / "audio" / f"{name}.wav", rng.normal(0, amplitude), _SAMPLE_RATE)
