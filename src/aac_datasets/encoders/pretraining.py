"""Whether an encoder's pretraining data includes a test set."""

from typing import NamedTuple

from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.registry import is_audioset_subset
from aac_datasets.encoders.identity import EncoderIdentity

_MAY_HAVE_SEEN = "The encoder may have been trained on these clips."
# LAION-Audio-630K includes Freesound and the BBC's sound effects, as WavCaps does.
_LAION_AUDIO, _LAION_AUDIO_SOURCES = "LAION-Audio-630K", {"freesound", "bbc"}


class PretrainingOverlap(NamedTuple):
    """The value of a result's `encoder_has_heard_it`, and the sentences for its caveats."""

    has_seen: bool | None  # None if that is not known
    caveats: list[str]


def check_pretraining_overlap(encoder: EncoderIdentity, table: ClipTable) -> PretrainingOverlap:
    """Compare the label of `encoder`'s pretraining data with the test clips `table`."""
    if is_audioset_subset(table.corpus, table.values("subset")):
        has_seen = encoder.has_heard_audiocaps
        caveats = {
            True: ["The encoder was trained on these clips, as part of AudioSet."],
            None: [_MAY_HAVE_SEEN],
            False: [],
        }
        return PretrainingOverlap(has_seen, caveats[has_seen])
    if table.corpus == "clotho" and "Clotho" in encoder.training_sets:
        caveat = "The encoder was trained on Clotho, and chosen by its scores on Clotho."
        return PretrainingOverlap(True, [caveat])
    may_have_seen = _LAION_AUDIO in encoder.training_sets and not _LAION_AUDIO_SOURCES.isdisjoint(
        table.values("source")
    )
    return PretrainingOverlap(None, [_MAY_HAVE_SEEN] if may_have_seen else [])
