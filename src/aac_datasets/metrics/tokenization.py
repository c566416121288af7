"""Caption tokenization: the named schemes, scripts written without spaces, and stop words."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from statistics import fmean
from unicodedata import normalize

import regex

from aac_datasets.metrics.ptb import tokenize_ptb

_SPECIAL_TOKENS = re.compile("<(?:pad|bos|eos|unk)>")
_CHARACTER_REPLACEMENTS = str.maketrans(
    {"`": "'", "\N{RIGHT SINGLE QUOTATION MARK}": "'", "&": " & "}
    | dict.fromkeys(',.!?;:"“”…(){}[]*\N{MULTIPLICATION SIGN}-#/+_~ʘ\\', " ")
)

# Name -> the Unicode scripts that it covers. Vocabularies store these names.
_SCRIPTS = {
    "Chinese/Japanese": ("Han", "Hiragana", "Katakana", "Bopomofo"),
    "Thai": ("Thai",),
    "Lao": ("Lao",),
    "Khmer": ("Khmer",),
    "Burmese": ("Myanmar",),
    "Tai": ("Tai_Le", "New_Tai_Lue", "Tai_Tham", "Tai_Viet"),
    "Javanese": ("Javanese",),
    "Balinese": ("Balinese",),
    "Yi": ("Yi",),
}
# These are also written with a space or U+200B after each word. Such words are not split.
_OPTIONALLY_SPACED = ("Khmer", "Burmese")
_MAX_MEAN_WORD_LENGTH = 5  # in characters
_LETTER = regex.compile(r"\p{L}")
_WIDTH_VARIANTS = regex.compile("[\uff00-\uffef]+")
_NON_ASCII_PUNCTUATION = regex.compile(r"[[\p{P}\u200b]--[\x00-\x7f\u2019]]", regex.V1)

# NLTK's English stop words, which derive from Snowball's.
STOP_WORDS = frozenset(
    """
    i me my myself we our ours ourselves you you're you've you'll you'd your yours yourself
    yourselves he him his himself she she's her hers herself it it's its itself they them their
    theirs themselves what which who whom this that that'll these those am is are was were be
    been being have has had having do does did doing a an the and but if or because as until
    while of at by for with about against between into through during before after above below
    to from up down in out on off over under again further then once here there when where why
    how all any both each few more most other some such no nor not only own same so than too
    very s t can will just don don't should should've now d ll m o re ve y ain aren aren't
    couldn couldn't didn didn't doesn doesn't hadn hadn't hasn hasn't haven haven't isn isn't ma
    mightn mightn't mustn mustn't needn needn't shan shan't shouldn shouldn't wasn wasn't weren
    weren't won won't wouldn wouldn't
    """.split()
)


def normalize_caption(text: str) -> str:
    """Normalize `text` as CoNeTTE does: lowercase, and spaces for punctuation but apostrophes."""
    text = _SPECIAL_TOKENS.sub("", text).lower().translate(_CHARACTER_REPLACEMENTS)
    return " ".join(text.split())


def _tokenize_conette(text: str) -> list[str]:
    return " ".join(tokenize_ptb(normalize_caption(text))).replace(" '", "'").split()


TOKENIZATIONS: dict[str, Callable[[str], list[str]]] = {
    "ptb": tokenize_ptb,
    "conette": _tokenize_conette,
    "none": str.split,
}


def detect_unspaced_scripts(texts: Iterable[str]) -> tuple[str, ...]:
    """Return the names of the scripts in `texts` that must be split into characters.

    A script counts if it supplies most of the letters of at least one text, so a Chinese name
    inside an English caption does not change how English captions are tokenized.
    """
    non_ascii_texts = [text for text in texts if not text.isascii()]
    return tuple(name for name in _SCRIPTS if _is_unspaced(name, non_ascii_texts))


def split_characters(
    text: str, scripts: Sequence[str], tokenize: Callable[[str], list[str]]
) -> list[str]:
    """Tokenize `text`, with one token for each character of `scripts`.

    Args:
        text: A caption or a transcript.
        scripts: Names from `detect_unspaced_scripts`. A character is a letter with its combining
            marks and subscript consonants.
        tokenize: Applied to the spans between such characters, or to a text without any.
    """
    if not scripts or not (pattern := _compile_character_pattern(tuple(scripts))).search(text):
        return tokenize(text)
    text = _WIDTH_VARIANTS.sub(lambda match: normalize("NFKC", match[0]), text)
    tokens: list[str] = []
    for index, span in enumerate(pattern.split(_NON_ASCII_PUNCTUATION.sub(" ", text))):
        if span:
            tokens += [span] if index % 2 else tokenize(span)
    return tokens


def is_character(token: str, scripts: Sequence[str]) -> bool:
    """Return whether `token` is a single character of one of `scripts`."""
    return bool(scripts and _compile_character_pattern(tuple(scripts)).fullmatch(token))


def describe_splitting(scripts: Sequence[str]) -> str:
    """Return the phrase by which a result reports that `scripts` were split."""
    return f"{' and '.join(scripts)} split into characters"


def validate_scripts(scripts: Iterable[str]) -> None:
    """Raise ValueError for a name that `detect_unspaced_scripts` never returns."""
    if unknown := [name for name in scripts if name not in _SCRIPTS]:
        raise ValueError(f"unknown script {unknown[0]!r}")


def _is_unspaced(name: str, texts: Sequence[str]) -> bool:
    character = _compile_character_pattern((name,))
    matching_texts = [
        text
        for text in texts
        if 2 * len(_LETTER.findall(character.sub("", text))) < len(_LETTER.findall(text))
    ]
    if matching_texts and name in _OPTIONALLY_SPACED:
        return fmean(_iter_word_lengths(character, matching_texts)) > _MAX_MEAN_WORD_LENGTH
    return bool(matching_texts)


def _iter_word_lengths(character: "regex.Pattern[str]", texts: Sequence[str]) -> Iterator[int]:
    for text in texts:
        for word in text.replace("\N{ZERO WIDTH SPACE}", " ").split():
            if character_count := len(character.findall(word)):
                yield character_count


@cache
def _compile_character_pattern(scripts: tuple[str, ...]) -> "regex.Pattern[str]":
    properties = "".join(rf"\p{{sc={script}}}" for name in scripts for script in _SCRIPTS[name])
    if "Chinese/Japanese" in scripts:  # kana's length mark and U+3006 have the script Common
        properties += "\u30fc\uff70\u3006"
    letter = rf"[[{properties}]&&[\p{{L}}\p{{Nl}}]]"
    # U+17D2 (Khmer) and U+1039 (Burmese) turn the next consonant into a subscript.
    return regex.compile(rf"({letter}(?:[\u17d2\u1039]{letter}|[\p{{M}}\u200c\u200d])*)", regex.V1)
