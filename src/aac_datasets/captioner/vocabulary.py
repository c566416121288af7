"""The captioner's vocabulary and word tokenizer.

Token ids are ordered as: four special tokens, the training words, one start token per task.
Words are split by spaCy's English rules, with which the published models were trained.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import groupby, product
from typing import Any, Self

from aac_datasets.base.errors import UsageError, validate_choice
from aac_datasets.metrics.tokenization import (
    STOP_WORDS,
    detect_unspaced_scripts,
    is_character,
    normalize_caption,
    split_characters,
    validate_scripts,
)

SPECIAL_TOKENS = ("<pad>", "<bos>", "<eos>", "<unk>")
PAD, BOS, EOS, UNK = range(4)
_TASK_TOKEN = re.compile(r"<bos_(.+)>", re.DOTALL)

_PUNCTUATION = "'<>¿¡·«»„\u2018\u201a\u00b4\u2013\u2014"
_CURRENCY = "$£€¥"
_UNITS = "[kdcm]?m[²³]?|ha|µm|nm|yd|in|ft|[kmµ]?g|t|lb|oz|kmh|mph|mbar|[kmgt]b|%"
_PREFIX = re.compile(f"[{_PUNCTUATION}{_CURRENCY}§%=°]")
_SUFFIX = re.compile(rf"(?:'s|[{_PUNCTUATION}°]|(?<=\d)(?:{_UNITS}|[{_CURRENCY}]))\Z")
_INFIX = re.compile(r"(°|(?<=\d)\^(?=\d)|(?<=[^\W_])(?:[<>=\u2013\u2014]|\u2014\u2014)(?=[^\W\d]))")
_MAX_SUFFIX_LENGTH, _MAX_WORD_LENGTH = 4, 200

# Maps stems to their clitics, whose apostrophes are optional. "|" marks a token boundary.
_CONTRACTIONS = {
    "i": "'m 'm|a",
    "i you he she it we they this that these those there": "'d 'd|'ve 'll 'll|'ve",
    "who what when where why how": "'d 'd|'ve 'll 'll|'ve 're 's 've",
    "i you we they these those there could might must should would not": "'ve",
    "you we they these those there": "'re",
    "he she it this that there": "'s",
    "ca could did do does had may might must need ought sha should wo would": "n't n't|'ve",
    "ai are dare has have is was were": "n't",
}
# Ordinary words that are spelled like a contraction without its apostrophe.
_NON_CONTRACTIONS = "hell ill its shed shell well were whore"
_SPECIAL_CASES = (
    "can|not gon|na got|ta c'm|on y'|all y|all let|'s how|'d|'y '' 's 'd 'll 're 'em 'bout 'cause "
    "'cos 'coz 'cuz 'nuff doin' goin' havin' lovin' nothin' nuthin' somethin' ol' <3 \u2018s"
)


class Vocabulary:
    """Converts between captions and token ids.

    Args:
        tokens: All tokens, in the order of their ids.
        stop_words: The words that a caption may repeat.
        character_scripts: The scripts, such as Thai, that have one token per character. A caption
            may repeat those tokens too.

    Attributes:
        tasks: The tasks that have a start token.
        repeatable: Ids of the tokens that a caption may repeat.
        special_ids: Ids of the special tokens and task tokens, which have no text.
    """

    def __init__(
        self,
        tokens: Iterable[str],
        stop_words: Collection[str] = STOP_WORDS,
        character_scripts: Sequence[str] = (),
    ) -> None:
        validate_scripts(character_scripts)
        self.character_scripts = tuple(character_scripts)
        self.tokens, self._stop_words = tuple(tokens), frozenset(stop_words)
        self._ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        if self.tokens[: len(SPECIAL_TOKENS)] != SPECIAL_TOKENS or len(self._ids) != len(
            self.tokens
        ):
            raise UsageError(
                f"A vocabulary starts with {' '.join(SPECIAL_TOKENS)}, and has no duplicates."
            )
        self._start_ids = {
            m[1]: self._ids[m[0]] for m in map(_TASK_TOKEN.fullmatch, self.tokens) if m
        }
        self.special_ids = frozenset({PAD, BOS, EOS, UNK, *self._start_ids.values()})
        self.tasks = tuple(self._start_ids)
        self.repeatable = tuple(
            index
            for index, token in enumerate(self.tokens)
            if token in self._stop_words or is_character(token, self.character_scripts)
        )

    @classmethod
    def from_captions(
        cls,
        captions: Iterable[str],
        tasks: Iterable[str] = (),
        character_scripts: Sequence[str] | None = None,
    ) -> Self:
        """Build a vocabulary of all words of `captions`. See `extend` for the arguments."""
        return cls(SPECIAL_TOKENS).extend(captions, tasks, character_scripts)

    def extend(
        self,
        captions: Iterable[str],
        tasks: Iterable[str] = (),
        character_scripts: Sequence[str] | None = None,
    ) -> Self:
        """Return a vocabulary with new tokens appended. Existing tokens keep their ids.

        Args:
            captions: Their new words are added in order of first occurrence.
            tasks: Each new task gets a start token.
            character_scripts: Added to this vocabulary's. Default: those detected in `captions`.
        """
        captions = list(captions)
        if character_scripts is None:
            character_scripts = detect_unspaced_scripts(captions)
        scripts = tuple(dict.fromkeys([*self.character_scripts, *character_scripts]))
        new_words = (word for caption in captions for word in words(caption, scripts))
        tokens = dict.fromkeys([*self.tokens, *new_words, *map(format_task_token, tasks)])
        return type(self)(tokens, self._stop_words | (STOP_WORDS - set(self.tokens)), scripts)

    def __len__(self) -> int:
        return len(self.tokens)

    def start(self, task: str | None = None) -> int:
        """Return the id of the start token of `task`, or of the plain `<bos>` for None."""
        if task is None:
            return BOS
        if not self.tasks:
            raise UsageError(f"This model was trained without tasks. Leave out the task {task!r}.")
        validate_choice("task", task, self.tasks)
        return self._start_ids[task]

    def encode(self, caption: str) -> list[int]:
        """Return the token ids of `caption`, without the start token and EOS."""
        return [self._ids.get(word, UNK) for word in words(caption, self.character_scripts)]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, without special tokens and task tokens."""
        return join_tokens(self.get_words(ids), self.character_scripts)

    def get_words(self, ids: Iterable[int]) -> tuple[str, ...]:
        """Return the tokens of `ids`, without special tokens and task tokens."""
        return tuple(self.tokens[token_id] for token_id in ids if token_id not in self.special_ids)

    def to_json(self) -> dict[str, list[str]]:
        """Return the content of a run's `vocabulary.json`."""
        stop_words = [self.tokens[token_id] for token_id in self.repeatable]
        return {
            "tokens": list(self.tokens),
            "stop_words": stop_words,
            "character_scripts": list(self.character_scripts),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(content["tokens"], content["stop_words"], content.get("character_scripts", ()))


def format_task_token(task: str) -> str:
    """Return the start token of `task`."""
    return f"<bos_{task}>"


def words(caption: str, character_scripts: Sequence[str] | None = None) -> list[str]:
    """Split a caption into lowercase words and clitics (`dog 's`), without punctuation.

    Args:
        caption: The text to tokenize.
        character_scripts: The scripts that get one token per character, as in a `Vocabulary`.
            By default they are detected in `caption`.
    """
    if character_scripts is None:
        character_scripts = detect_unspaced_scripts([caption])
    return split_characters(unicodedata.normalize("NFC", caption), character_scripts, _split_words)


def join_tokens(tokens: Iterable[str], character_scripts: Sequence[str] = ()) -> str:
    """Join tokens with spaces, except next to a character of `character_scripts`."""
    if character_scripts:
        runs = groupby(tokens, lambda token: is_character(token, character_scripts))
        text = "".join(("" if is_unspaced else " ").join(run) for is_unspaced, run in runs)
    else:
        text = " ".join(tokens)
    text = re.sub(r""" (?=[,.!?;:"'])""", "", text)
    return " ".join((re.sub(" ?- ?", "-", text) if "-" in text else text).split())


def _split_words(text: str) -> list[str]:
    return [word for chunk in normalize_caption(text).split() for word in _split_affixes(chunk)]


@lru_cache(maxsize=2**16)
def _split_affixes(chunk: str) -> tuple[str, ...]:
    """Split prefixes and suffixes off `chunk` until a special case or a plain word remains."""
    special_cases = _build_special_cases()
    prefixes: list[str] = []
    suffixes: list[str] = []
    while chunk and chunk not in special_cases and len(chunk) <= _MAX_WORD_LENGTH:
        prefix = _PREFIX.match(chunk)
        suffix = _SUFFIX.search(chunk, max(bool(prefix), len(chunk) - _MAX_SUFFIX_LENGTH))
        if prefix and not (suffix and chunk[: suffix.start()] in special_cases):
            prefixes.append(prefix[0])
            chunk = chunk[1:]
        elif suffix:
            suffixes.insert(0, suffix[0])
            chunk = chunk[: suffix.start()]
        else:
            break
    stem_tokens = special_cases.get(chunk) or filter(None, _INFIX.split(chunk))
    return (*prefixes, *stem_tokens, *suffixes)


@cache
def _build_special_cases() -> dict[str, tuple[str, ...]]:
    """Map each spelling that overrides the affix rules to its tokens."""
    spellings = _SPECIAL_CASES.split() + [
        f"{h}|{meridiem}" for h in range(1, 13) for meridiem in ("am", "pm")
    ]
    for stems, endings in _CONTRACTIONS.items():
        for stem, ending in product(stems.split(), endings.split()):
            spellings += [f"{stem}|{ending}", f"{stem}|{ending}".replace("'", "")]
    table = {spelling.replace("|", ""): tuple(spelling.split("|")) for spelling in spellings}
    return table | {word: (word,) for word in _NON_CONTRACTIONS.split()}
