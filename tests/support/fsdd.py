"""The Free Spoken Digit Dataset as CSV files of transcripts."""

from aac_datasets.base.tables import write_csv

DIGITS = "zero one two three four five six seven eight nine".split()
# In alphabetical order: the last is held out, and the one before it is the validation set.
SPEAKERS = {
    "train": ("george", "jackson", "lucas", "nicolas"),
    "val": ("theo",),
    "test": ("yweweler",),
}


def write_fsdd_tables(data_directory, output_directory, takes=15, digits=10):
    """Write a CSV per role for the recordings in `data_directory`/fsdd. Return them by role."""
    paths = {role: output_directory / f"{role}.csv" for role in SPEAKERS}
    for role, speakers in SPEAKERS.items():
        rows = [
            (
                data_directory / "fsdd" / "recordings" / f"{digit}_{speaker}_{take}.wav",
                word,
                speaker,
            )
            for speaker in speakers
            for digit, word in enumerate(DIGITS[:digits])
            for take in range(takes)
        ]
        write_csv(paths[role], ("file_name", "text", "speaker"), rows)
    return paths
