"""Keyword lists, and the labels that captions give: whether a caption contains a keyword."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import regex
from numpy.typing import NDArray

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import UsageError
from aac_datasets.base.tables import Table, find_header, parse_user_sheet, read_text

Keywords = PathLike | Iterable[str]  # a text file, or the keywords themselves

# H. Kamper, G. Shakhnarovich, K. Livescu. Semantic Speech Retrieval with a Visually Grounded Model
# of Untranscribed Speech. TASLP 2019. From github.com/kamperh/semantic_flickraudio, CC BY-SA 4.0.
KEYWORDS = tuple(
    """
    air baby ball beach bike black boy brown building camera car carrying children climbing dirt
    dogs face field football grass hair hat holding jacket jumps large little mountain mouth ocean
    orange park pink pool race red rides riding road rock running sand shirt sits sitting skateboard
    small smiling snow snowy soccer stands stick street swimming tennis three top toy tree walks
    water wearing white women yellow young
    """.split()
)

_WORD_PATTERN = regex.compile(r"\w+(?:[-']\w+)*")  # unlike in `re`, \w includes combining marks
_HEADERS = ("keyword", "keywords")


def read_keywords(keywords: Keywords) -> list[str]:
    """Return the distinct keywords of a sequence or a file, in order.

    A file is a table with a column `keyword`, or else a list separated by line ends, tabs, commas
    or semicolons, in which a line that starts with `# ` is a comment.
    """
    source = "`keywords`"
    if isinstance(keywords, str | os.PathLike):
        source, keywords = str(keywords), filter(split_words, _read_cells(Table.parse(keywords)))
    by_words: dict[tuple[str, ...], str] = {}
    for keyword in keywords:
        if not (isinstance(keyword, str) and (words := split_words(keyword))):
            raise UsageError(f"{source} holds {keyword!r}, which is not a word or a phrase.")
        by_words.setdefault(words, " ".join(unicodedata.normalize("NFC", keyword).split()))
    if not by_words:
        raise UsageError(f"{source} lists no keywords. Give one word or phrase on each line.")
    return list(by_words.values())


def _read_cells(file: Table) -> list[str]:
    text = read_text(file)
    if find_header(text, _has_keyword_column):
        columns = parse_user_sheet(file, text, _has_keyword_column, "`keyword`").columns
        return list(next(columns[name] for name in _HEADERS if name in columns))
    lines = (line for line in text.splitlines() if not re.match(r"\s*#+\s", line))
    return [cell.strip().strip('"') for line in lines for cell in re.split(r"[\t,;]", line)]


def _has_keyword_column(names: set[str]) -> bool:
    return not names.isdisjoint(_HEADERS)


def split_words(text: str) -> tuple[str, ...]:
    """Return the words of `text` in lower case, without the punctuation around them."""
    normalized = unicodedata.normalize("NFKC", text).replace("\u2019", "'").casefold()
    return tuple(_WORD_PATTERN.findall(normalized))


def count_mentions(captions: Sequence[Sequence[str]], keywords: Sequence[str]) -> NDArray[np.int32]:
    """Return (images, keywords): how many of each image's `captions` contain each keyword.

    Whole words must match, without stemming: "dog" matches neither "dogs" nor "dog's".
    """
    columns = {split_words(keyword): index for index, keyword in enumerate(keywords)}
    lengths = set(map(len, columns))
    counts = np.zeros((len(captions), len(keywords)), np.int32)
    for row, texts in enumerate(captions):
        for words in map(split_words, texts):
            phrases = {words[i : i + n] for n in lengths for i in range(len(words))}
            counts[row, [columns[phrase] for phrase in phrases if phrase in columns]] += 1
    return counts
