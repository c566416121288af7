"""Word error rate, and the text normalization that references and transcriptions share.

English numbers are spelled as they are spoken, so that "21" and "twenty-one" are the same words.
Most numbers have several readings. Each `_read_*` function lists them, the default one first.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from aac_datasets.base.environment import check_extra_installed
from aac_datasets.base.errors import UsageError
from aac_datasets.metrics.tokenization import detect_unspaced_scripts, split_characters

_ENGLISH_SPELLINGS = {"mr": "mister", "mrs": "missus", "dr": "doctor", "ok": "okay"}
_APOSTROPHES = str.maketrans(dict.fromkeys("\u2019\u2018\u02bc\u00b4`", "'"))
_QUOTE = re.compile(r"(?<!\S)'+|'+(?!\S)")
# Joiners, the soft hyphen and direction marks are invisible and do not separate words.
_INVISIBLE = re.compile("[\xad\u061c\u200c-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_BEFORE_FRACTION = re.compile("(?=[¼-¾\u2150-\u215e])")  # NFKC would turn 1½ into 11/2

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_TENS = "- - twenty thirty forty fifty sixty seventy eighty ninety".split()
_SCALES = {10**12: "trillion", 10**9: "billion", 10**6: "million", 1000: "thousand", 100: "hundred"}
_SCALE_ABBREVIATIONS = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth"}
_ORDINALS |= {"eight": "eighth", "nine": "ninth", "twelve": "twelfth"}
# Symbol -> (singular, plural)
_UNITS = {
    "$": ("dollar", "dollars"),
    "£": ("pound", "pounds"),
    "€": ("euro", "euros"),
    "¥": ("yen", "yen"),
    "₹": ("rupee", "rupees"),
    "¢": ("cent", "cents"),
    "°": ("degree", "degrees"),
}
_MINOR_UNITS = {"$": _UNITS["¢"], "€": _UNITS["¢"], "£": ("penny", "pence")}
_NUMBER = re.compile(
    r"""
    (?<![0-9:])(?P<hours>[01]?[0-9]|2[0-4]):(?P<minutes>[0-5][0-9])(?!:?[0-9])
  | (?<![0-9/])(?P<numerator>[1-9])[/\u2044](?P<denominator>10|[2-9])(?![0-9/])
  | (?P<minus>(?<![^\s(])[-\u2212])?
    (?:(?P<currency>[$£€¥₹])\ ?)?
    (?P<integer>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?<![\w.])(?=\.[0-9]))
    (?:\.(?P<decimals>[0-9]+))?
    (?(currency)
        (?P<scale>[\ -]?(?:thousand|[mb]illion|trillion)\b|(?:bn|[kmb])\b)?
      | (?P<suffix>(?:st|nd|rd|th|'?s|k)\b|\ ?[%°¢]|\ ?[$£€¥₹](?!\ ?[0-9]))?
    )
    """,
    re.VERBOSE,
)


def word_error_rate(
    references: Sequence[str], transcriptions: Sequence[str], language: str = "en"
) -> float:
    """Return all word errors over all reference words, in percent. It can exceed 100.

    Args:
        references: One text per clip.
        transcriptions: One text per clip, in the same order.
        language: The Whisper language code that selects the normalization rules.
    """
    return compute_pooled_wer(count_word_errors(references, transcriptions, language))


def count_word_errors(
    references: Sequence[str], transcriptions: Sequence[str], language: str = "en"
) -> NDArray[np.int64]:
    """Return (clips, 2): each clip's edit distance in words, and its reference word count.

    The arguments are those of `word_error_rate`.
    In the scripts that `detect_unspaced_scripts(references)` names, each character is a word.
    """
    check_extra_installed("speech", "The word error rate", "jiwer")
    import jiwer

    if isinstance(references, str) or isinstance(transcriptions, str):
        raise UsageError("Give a list of references and a list of transcriptions.")
    if len(references) != len(transcriptions):
        raise UsageError(
            f"There are {len(references):,} references and {len(transcriptions):,} "
            "transcriptions. Give one of each for every clip."
        )
    counts = np.zeros((len(references), 2), np.int64)
    scripts = detect_unspaced_scripts(references)
    for row, (reference, hypothesis) in enumerate(zip(references, transcriptions, strict=True)):
        reference = _normalize_against(reference, normalize_text(hypothesis, language), language)
        hypothesis = _normalize_against(hypothesis, reference, language)
        reference_text, hypothesis_text = (
            " ".join(split_characters(text, scripts, str.split)) for text in (reference, hypothesis)
        )
        alignment = jiwer.process_words(reference_text, hypothesis_text)
        counts[row] = (
            alignment.substitutions + alignment.deletions + alignment.insertions,
            len(reference_text.split()),
        )
    return counts


def compute_pooled_wer(counts: NDArray[np.int64]) -> float:
    """Return the word error rate in percent, from the result of `count_word_errors`."""
    errors, words = counts.sum(0).tolist()
    if not words:
        raise UsageError("The references contain no words, so there is no word error rate.")
    return float(100 * errors / words)


def normalize_text(text: str, language: str = "en") -> str:
    """Convert `text` to lower case, remove its punctuation and, in English, spell its numbers.

    No word is dropped or merged. Whisper's normalizer does both: it deletes "(music)" and turns
    "seven, seven" into "77", which hides insertions.

    Args:
        text: A reference or a transcription.
        language: Its Whisper language code.
    """
    return _normalize_against(text, "", language)


def _normalize_against(text: str, counterpart: str, language: str) -> str:
    """A number with several readings takes the one that the normalized `counterpart` has."""
    text = _BEFORE_FRACTION.sub(" ", _INVISIBLE.sub("", text.translate(_APOSTROPHES)))
    text = unicodedata.normalize("NFKC", text)
    if language in ("tr", "az"):
        text = text.replace("I", "\N{LATIN SMALL LETTER DOTLESS I}")
    text = text.replace("İ", "i").lower()  # `lower()` would add a combining dot
    if language == "en":
        text = _spell_numbers(text, counterpart).replace("&", " and ")
    # Not \w, which lacks the vowel signs of Indic scripts.
    characters = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    words = _QUOTE.sub("", "".join(characters)).split()
    return " ".join(_ENGLISH_SPELLINGS.get(w, w) if language == "en" else w for w in words)


def _spell_numbers(text: str, counterpart: str = "") -> str:
    """Replace each number in `text` by words.

    Args:
        text: In lower case.
        counterpart: The normalized text that `text` will be compared with. A number takes the
            longest of its readings that occurs there, or else its default reading.
    """
    padded_counterpart = f" {counterpart} "

    def choose_reading(number: re.Match[str]) -> str:
        readings = [f" {reading} " for reading in _read_number(number)]
        shared = (reading for reading in readings if reading in padded_counterpart)
        return max(shared, key=lambda reading: reading.count(" "), default=readings[0])

    return _NUMBER.sub(choose_reading, text)


def _read_number(number: re.Match[str]) -> list[str]:
    if number["hours"]:
        return _read_time(int(number["hours"]), int(number["minutes"]))
    if number["numerator"]:
        return _read_fraction(int(number["numerator"]), int(number["denominator"]))
    parts = number.groupdict("")
    integer, decimals, suffix = parts["integer"], parts["decimals"], parts["suffix"].strip(" '")
    if symbol := parts["currency"] or (suffix if suffix in _UNITS else ""):
        readings = _read_amount(symbol, integer, decimals, parts["scale"].strip(" -"))
    else:
        readings = _read_suffixed(integer, decimals, suffix)
    if parts["minus"]:  # The sign may also be a dash, which is not spoken.
        return _combine(["minus", "negative", ""], readings)
    return readings


def _read_suffixed(integer: str, decimals: str, suffix: str) -> list[str]:
    readings = _read_decimal(integer, decimals)
    if suffix == "%":
        return _combine(readings, ["percent", "per cent"])
    if suffix == "k":
        return _combine(readings, ["k", "thousand"])
    if suffix not in ("", "s"):
        return list(map(_make_ordinal, readings))
    if not decimals and re.fullmatch(r"[1-9][0-9]{2,3}", integer):
        pairs = _read_digit_pairs(int(integer))
        is_year = re.fullmatch(r"1[1-9]..|20[1-9].", integer)
        readings = [pairs, *readings] if is_year else [*readings, pairs]
    if suffix == "s":
        plurals = [re.sub(r"^one (?=hundreds|thousands)", "", _make_plural(r)) for r in readings]
        return [*plurals, *_attach_unit(readings, ("second", "seconds"))]
    return readings


def _read_amount(symbol: str, integer: str, decimals: str, scale: str) -> list[str]:
    unit, readings = _UNITS[symbol], _read_decimal(integer, decimals)
    if scale:
        scaled = _combine(readings, [_SCALE_ABBREVIATIONS.get(scale, scale)])
        return _attach_unit(_add_article_readings(scaled), unit)
    if len(decimals) != 2 or symbol not in _MINOR_UNITS:
        return _attach_unit(readings, unit)
    major_numbers, minor_number = _read_integer(integer or "0"), _spell_cardinal(int(decimals))
    major = _attach_unit(major_numbers, unit)
    minor = _attach_unit([minor_number], _MINOR_UNITS[symbol])
    if decimals == "00":
        return major
    if not integer.strip("0"):
        return minor + _attach_unit(readings, unit)
    return [
        *_combine(major, ["", "and"], minor),
        *_combine([*major, *major_numbers], [_spell_two_digits(int(decimals))]),
        *_attach_unit(readings, unit),
    ]


def _attach_unit(readings: list[str], unit: tuple[str, str]) -> list[str]:
    """The singular also follows other numbers, as in "a five dollar bill"."""
    singular, plural = unit
    if readings[0] == "one":
        return _combine(["one", "a"], [singular])
    return _combine(readings, [plural, singular])


def _read_time(hours: int, minutes: int) -> list[str]:
    endings = [_spell_two_digits(minutes)] if minutes else ["o'clock", "", "hundred"]
    return _combine([_spell_cardinal(hours)], endings)


def _read_fraction(numerator: int, denominator: int) -> list[str]:
    separate = f"{_SMALL[numerator]} {_SMALL[denominator]}"
    if numerator >= denominator:
        return [separate]
    ordinal = _make_ordinal(_SMALL[denominator])
    names = {2: ["half"], 4: ["quarter", ordinal]}.get(denominator, [ordinal])
    if numerator == 1:
        return [*_combine(["", "and"], ["one", "a", "an"], names), *names, separate]
    return [*_combine(["", "and"], [_SMALL[numerator]], [f"{name}s" for name in names]), separate]


def _read_decimal(integer: str, decimals: str) -> list[str]:
    if not decimals:
        return _read_integer(integer)
    heads = _read_integer(integer) if integer.strip("0") else ["zero", "", "oh", "nought"]
    readings = _combine(heads, ["point"], _read_digits(decimals))
    is_half = decimals == "5" and integer.strip("0")
    return readings + _combine(heads, ["and a half"]) if is_half else readings


def _read_integer(text: str) -> list[str]:
    digits = text.replace(",", "")
    is_grouped = digits != text
    if digits.startswith("0") or len(digits) > (15 if is_grouped else 12):
        return _read_digits(digits)
    number = int(digits)
    readings = _add_article_readings([_spell_cardinal(number), _spell_cardinal(number, "and ")])
    if 1000 < number < 10_000 and number % 1000 and not number % 100:
        readings.append(_read_digit_pairs(number))
    return readings if is_grouped or number < 100 else readings + _read_digits(digits)


def _add_article_readings(readings: list[str]) -> list[str]:
    """Add "a hundred" for "one hundred"."""
    return readings + [f"a {reading[4:]}" for reading in readings if reading.startswith("one ")]


def _read_digits(digits: str) -> list[str]:
    reading = " ".join(_SMALL[int(digit)] for digit in digits)
    return [reading, reading.replace("zero", "oh")]


def _read_digit_pairs(number: int) -> str:
    """As a year is read: 1905 is "nineteen oh five"."""
    hundreds, remainder = divmod(number, 100)
    return f"{_spell_cardinal(hundreds)} {_spell_two_digits(remainder) if remainder else 'hundred'}"


def _spell_two_digits(number: int) -> str:
    return f"oh {_SMALL[number]}" if number < 10 else _spell_cardinal(number)


def _spell_cardinal(number: int, conjunction: str = "") -> str:
    """`conjunction` precedes a remainder below 100, as in "one hundred and five"."""
    if number < 20:
        return _SMALL[number]
    if number < 100:
        tens, units = divmod(number, 10)
        return f"{_TENS[tens]} {_SMALL[units]}" if units else _TENS[tens]
    scale = next(scale for scale in _SCALES if number >= scale)
    count, remainder = divmod(number, scale)
    head = f"{_spell_cardinal(count, conjunction)} {_SCALES[scale]}"
    if not remainder:
        return head
    return f"{head} {conjunction * (remainder < 100)}{_spell_cardinal(remainder, conjunction)}"


def _make_plural(reading: str) -> str:
    return re.sub("y$", "ie", reading) + ("es" if reading.endswith("x") else "s")


def _make_ordinal(reading: str) -> str:
    head, space, last_word = reading.rpartition(" ")
    return head + space + _ORDINALS.get(last_word, re.sub("y$", "ie", last_word) + "th")


def _combine(*alternatives: list[str]) -> list[str]:
    """Return every sequence of one phrase from each list. An empty phrase is omitted."""
    return [" ".join(filter(None, phrases)) for phrases in product(*alternatives)]
