"""Token vectors of a transcript: a Hugging Face text model, TF-IDF, a lexicon or fastText."""

import gzip
import hashlib
import json
import math
import mmap
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.backends.device import exact_float32
from aac_datasets.base.environment import check_extra_installed
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.tables import Table, read_user_sheet
from aac_datasets.encoders import Encoder
from aac_datasets.encoders.transformers_io import get_max_token_count, load_text_model
from aac_datasets.nn.packing import bucket_by_length
from aac_datasets.speech.emotion.alignment import Float32Array
from aac_datasets.speech.emotion.annotations import clean_text, read_transcript
from aac_datasets.speech.emotion.feature_spec import FeatureSource

T = TypeVar("T")
WordVectors = tuple[dict[str, Float32Array], int]  # the vectors by word, and their dimension

_LAYER_COUNT = 4
_MAX_BATCH_TOKENS = 512
# Its token ids are part of the cache identity, to detect a change in cleaning or tokenization.
_PROBE_TEXT = "C'est l'Été, 日本 42"
# Without effect on text, but part of the identity in stored runs and caches.
_STORED_FRONT_END = {
    "sample_rate": 1,
    "frame_samples": 1,
    "min_samples": 1,
    "window_frames": 384,
    "context_frames": 0,
}

_WORD_PATTERN = r"\b\w+\b"
_WORD_COLUMNS = ("word", "term")
_WORD_CELL = re.compile(r"^[^\t,;|]+|[^\W\d_][^\t,;|]*")  # the first cell, or one with a letter
_FASTTEXT_MAGIC = struct.pack("<ii", 793712314, 12)
# dim, bucket count, minimum and maximum n-gram length, entry count, size of the pruning index
_FASTTEXT_HEADER = struct.Struct("<8xi28xiii12xi8x8xq")


class TextEncoder(Encoder):
    """Encodes a transcript file to (tokens, dim): the last four hidden layers, concatenated.

    Each utterance is encoded independently.

    Args:
        source: A `text:MODEL` source.
        language: A language code, for a model with language embeddings.
        device: Where the model runs.
    """

    batch_size = 1  # `embed_texts` batches within a transcript

    def __init__(self, source: FeatureSource, language: str | None, device: torch.device) -> None:
        check_extra_installed("speech", f"The feature {source}", "transformers")
        model, self._tokenizer = load_text_model(source.argument, encoder_only=False)
        config = model.config
        self._model = model.get_encoder() if config.is_encoder_decoder else model
        self._language_id = _get_language_id(config, source, language)
        sample = self._tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = sample["input_ids"], sample["special_tokens_mask"]
        self._prefix_ids = ids[: is_special.index(0)]
        self._suffix_ids = ids[len(ids) - is_special[::-1].index(0) :]
        max_length = get_max_token_count(config, self._tokenizer)
        self._chunk_length = max_length - len(self._prefix_ids + self._suffix_ids)
        vocabulary = json.dumps(sorted(self._tokenizer.get_vocab().items())).encode()
        super().__init__(
            source.label if self._language_id is None else f"{source.label},{language}",
            self._encode_chunks([ids[:1]])[0].shape[1],
            # The pooler is unused, and randomly initialized if the checkpoint lacks it.
            weights={k: v for k, v in model.state_dict().items() if not k.startswith("pooler")},
            settings={
                **_STORED_FRONT_END,
                "layers": _LAYER_COUNT,
                "language": self._language_id,
                "sample": self.tokenize([clean_text(_PROBE_TEXT)]),
                "vocabulary": hashlib.sha256(vocabulary).hexdigest(),
            },
            architecture=config.model_type,
            device=device,
        )
        self._model.to(self.device)

    def load(self, path: Path) -> list[str]:
        return read_transcript(path).texts

    def encode(self, transcripts: Sequence[Sequence[str]]) -> Sequence[Tensor]:
        return [self.embed_texts(texts) for texts in transcripts]

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, without special tokens."""
        options = {"add_special_tokens": False, "verbose": False}
        return [self._tokenizer.encode(text, **options) for text in texts]

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return (tokens, dim) on the CPU, for the utterances `texts` of one transcript."""
        chunks = [
            ids[start : start + self._chunk_length]
            for ids in self.tokenize(texts)
            for start in range(0, len(ids), self._chunk_length)
        ]
        vectors: dict[int, Tensor] = {}
        for batch in bucket_by_length(list(map(len, chunks)), _MAX_BATCH_TOKENS):
            encoded = self._encode_chunks([chunks[index] for index in batch])
            vectors.update(zip(batch, encoded, strict=True))
        empty = torch.empty(0, self.identity.dim)
        return torch.cat([empty, *(vectors[index] for index in range(len(chunks)))])

    def _encode_chunks(self, chunks: Sequence[list[int]]) -> list[Tensor]:
        rows = [torch.tensor(self._prefix_ids + chunk + self._suffix_ids) for chunk in chunks]
        inputs = {
            "input_ids": pad_sequence(rows, True, self._tokenizer.pad_token_id or 0),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True),
        }
        if self._language_id is not None:
            inputs["langs"] = torch.full_like(inputs["input_ids"], self._language_id)
        device = self._model.device
        with torch.no_grad(), exact_float32(device):
            inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
            layers = self._model(**inputs, output_hidden_states=True).hidden_states
        states = torch.cat(layers[-_LAYER_COUNT:], 2)[:, len(self._prefix_ids) :].cpu()
        return [row[: len(chunk)] for row, chunk in zip(states, chunks, strict=True)]


def _get_language_id(config: Any, source: FeatureSource, language: str | None) -> int | None:
    """Return None unless the model adds a language embedding to each token, as XLM does."""
    if getattr(config, "n_langs", 1) == 1 or not getattr(config, "use_lang_emb", True):
        return None
    ids = getattr(config, "lang2id", None) or {}
    if language not in ids:
        raise UsageError(f"{source} needs --language, as one of: {', '.join(ids)}.")
    return int(ids[language])


@dataclass(frozen=True)
class TfidfModel:
    """TF-IDF as one value per word. Each utterance is a document."""

    idf: dict[str, float]
    unknown_word_idf: float

    @classmethod
    def fit(cls, texts: Sequence[str]) -> Self:
        """Compute the smoothed inverse document frequencies of the words in `texts`."""
        vectorizer = _create_vectorizer()
        unknown_word_idf = math.log(1 + len(texts)) + 1
        if not any(map(vectorizer.build_analyzer(), texts)):
            return cls({}, unknown_word_idf)
        words = vectorizer.fit(texts).get_feature_names_out()
        return cls(dict(zip(words, vectorizer.idf_.tolist(), strict=True)), unknown_word_idf)

    def transform(self, texts: Sequence[str]) -> tuple[Float32Array, list[int]]:
        """Return the (words, 1) values of `texts`, and the number of words of each text."""
        values, word_counts = [np.empty(0)], []
        for words in map(_create_vectorizer().build_analyzer(), texts):
            unique, inverse, counts = np.unique(words, return_inverse=True, return_counts=True)
            scores = counts * np.array([self.idf.get(w, self.unknown_word_idf) for w in unique])
            values.append(scores[inverse] / np.linalg.norm(scores))
            word_counts.append(len(words))
        return np.concatenate(values, dtype=np.float32)[:, None], word_counts

    def to_dict(self) -> dict[str, Any]:
        """Return the content of a run's `idf.json`."""
        return {"weights": self.idf, "unseen": self.unknown_word_idf}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        return cls(content["weights"], content["unseen"])


def _create_vectorizer() -> Any:
    check_extra_installed("speech", "TF-IDF", "sklearn")
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(token_pattern=_WORD_PATTERN)


def read_lexicon(source: Path | Table, words: set[str], target: str) -> WordVectors:
    """Read the `target` column for `words` only, since `source` may have millions of rows."""
    csv_table = read_user_sheet(
        source,
        lambda names: target in names and not names.isdisjoint(_WORD_COLUMNS),
        f"`word` and `{target}`",
        keep=lambda line: not words.isdisjoint(map(clean_text, _WORD_CELL.findall(line))),
    )
    entries = csv_table.columns[next(name for name in _WORD_COLUMNS if name in csv_table.columns)]
    rows = zip(entries, np.array(csv_table.parse_numbers(target), np.float32)[:, None], strict=True)
    return _match_words(((entry, v) for entry, v in rows if not np.isnan(v[0])), words), 1


def read_fasttext(path: Path, words: set[str]) -> WordVectors:
    """Read the vectors of `words` from a .vec or .vec.gz file, or from a .bin model at `path`.

    A .bin model also has vectors for out-of-vocabulary words.
    """
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if is_gzip else path.open("rb", buffering=2**20) as file:
            is_binary = file.read(len(_FASTTEXT_MAGIC)) == _FASTTEXT_MAGIC
            file.seek(0)
            if not is_binary:
                return _read_vec_lines(file, words)
        if is_gzip:
            raise ValueError("a .bin model must be decompressed first")
        return _read_binary_model(path, words)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(
            f"{path} cannot be read as fastText vectors ({error}). "
            "Give a complete .bin, .vec or .vec.gz file."
        ) from None


def _match_words(entries: Iterable[tuple[str, T]], words: set[str]) -> dict[str, T]:
    """Prefer a word's exact entry, else the first that is equal after cleaning, like "Angst"."""
    matches: dict[str, T] = {}
    for entry, value in entries:
        word = clean_text(entry)
        if word in words and (word == entry.strip() or word not in matches):
            matches[word] = value
    return matches


def _read_vec_lines(lines: Iterable[bytes], words: set[str]) -> WordVectors:
    lines = iter(lines)
    header = next(lines, b"").decode("utf-8-sig").split()
    if len(header) != 2 or not all(map(str.isdecimal, header)):
        raise ValueError("its first line is not the word count and the dimension")
    expected_count, dim = map(int, header)

    def iter_entries() -> Iterator[tuple[str, bytes]]:
        count = 0
        for line in lines:
            if (end := line.find(b" ")) > 0:
                count += 1
                yield line[:end].decode(errors="replace"), line
        if count < expected_count:
            raise ValueError(f"it ends after {count:,} of its {expected_count:,} words")

    vectors = {}
    for word, line in _match_words(iter_entries(), words).items():
        vectors[word] = np.array(line.split()[1:], np.float32)
        if len(vectors[word]) != dim or not np.isfinite(vectors[word]).all():
            raise ValueError(f"{word!r} does not have {dim} finite values")
    return vectors, dim


def _read_binary_model(path: Path, words: set[str]) -> WordVectors:
    """A word's vector is the mean of its vocabulary row, if any, and its n-grams' rows."""
    encoded_words, vocabulary_rows = {word.encode() for word in words}, {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _FASTTEXT_HEADER.unpack_from(data)
        dim, bucket_count, min_length, max_length, entry_count, pruned_size = header
        offset = _FASTTEXT_HEADER.size
        for row in range(entry_count):
            if (end := data.find(b"\0", offset)) < 0:
                raise ValueError("it is truncated")
            if data[offset:end] in encoded_words:
                vocabulary_rows[data[offset:end].decode()] = [row]
            offset = end + 10  # the terminator, an int64 count and a type byte
        is_quantized, row_count = struct.unpack_from("<?q", data, offset)
    if is_quantized or pruned_size >= 0:
        raise ValueError("it is quantized")
    matrix = np.memmap(path, "<f4", "r", offset + 17, (row_count, dim))
    vectors = {}
    for word in words:
        ngrams = _iter_ngrams(f"<{word}>", min_length, max_length) if bucket_count else ()
        ngram_rows = [row_count - bucket_count + _hash_ngram(n) % bucket_count for n in ngrams]
        if rows := vocabulary_rows.get(word, []) + ngram_rows:
            vectors[word] = np.array(matrix[rows]).mean(0)
    return vectors, dim


def _iter_ngrams(text: str, min_length: int, max_length: int) -> Iterator[str]:
    for length in range(max(1, min_length), max_length + 1):
        ngrams = (text[start : start + length] for start in range(len(text) - length + 1))
        yield from (ngram for ngram in ngrams if ngram not in ("<", ">"))


def _hash_ngram(ngram: str) -> int:
    """FNV-1a over signed bytes, as in fastText."""
    value = 2166136261
    for byte in memoryview(ngram.encode()).cast("b"):
        value = (value ^ byte) * 16777619 & 0xFFFFFFFF
    return value
