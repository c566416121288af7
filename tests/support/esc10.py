"""ESC-10's clips with template-made captions. The corpus itself has class labels only."""

import random

from aac_datasets.base.tables import write_exact_csv

# By class number: the class word, subjects that contain it, and verb phrases.
_SOUNDS = {
    "001": ("dog", ["a dog", "a large dog", "a small dog"], ["barks", "is barking", "yelps"]),
    "002": ("rain", ["rain", "heavy rain", "steady rain"], ["falls", "is pouring", "patters"]),
    "003": ("waves", ["waves", "sea waves", "big waves"], ["crash", "roll in", "are breaking"]),
    "004": ("baby", ["a baby", "a young baby", "an upset baby"], ["cries", "is crying", "wails"]),
    "005": ("clock", ["a clock", "an old clock", "a wall clock"], ["ticks", "is ticking"]),
    "006": ("person", ["a person", "a sick person"], ["sneezes", "is sneezing"]),
    "007": ("helicopter", ["a helicopter", "a loud helicopter"], ["hovers", "flies", "passes"]),
    "008": ("chainsaw", ["a chainsaw", "a noisy chainsaw"], ["revs", "cuts wood", "is running"]),
    "009": ("rooster", ["a rooster", "a proud rooster"], ["crows", "is crowing", "calls"]),
    "010": ("fire", ["a fire", "a wood fire", "a small fire"], ["crackles", "burns", "pops"]),
}
_ENDINGS = ["", "nearby", "in the distance", "for a while", "again and again", "outside"]
_OPENINGS = {"plain": [""], "narrated": ["in this recording", "in this clip", "in this scene"]}
STYLES = tuple(_OPENINGS)


def list_clips(data_directory, folds):
    paths = sorted((data_directory / "esc10").glob("*/*.ogg"))
    return [path for path in paths if int(path.name[0]) in folds]


def get_class_word(path):
    return _SOUNDS[path.parent.name[:3]][0]


def mentions_only_class(caption, class_word):
    return {word for word, _, _ in _SOUNDS.values()} & set(caption.split()) == {class_word}


def detect_style(caption):
    return "narrated" if caption.startswith("in this ") else "plain"


def split_by_recording(paths):
    """Return (training, validation) paths. Each class's last recording is held out entirely."""
    recording = {path: path.name.split("-")[1] for path in paths}
    held_out = set({get_class_word(path): recording[path] for path in paths}.values())
    validation = [path for path in paths if recording[path] in held_out]
    return [path for path in paths if path not in validation], validation


def write_caption_csv(path, paths, styles=(), audio=None):
    """Write five captions per clip and style. `audio` replaces the clips' files, for a control."""
    rows = []
    for clip, file in zip(paths, audio or paths, strict=True):
        _, subjects, verbs = _SOUNDS[clip.parent.name[:3]]
        choose = random.Random(clip.name).choice
        for style in styles or STYLES[:1]:
            for _ in range(5):
                parts = map(choose, (_OPENINGS[style], subjects, verbs, _ENDINGS))
                text = " ".join(filter(None, parts)).capitalize() + "."
                rows.append([file, text, "freesound", file.name.split("-")[1], style])
    column_count = 5 if styles else 4
    header = ["file_name", "caption", "source", "source_id", "task"]
    write_exact_csv(path, header[:column_count], (row[:column_count] for row in rows))
    return path
