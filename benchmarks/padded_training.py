"""The baseline of `train_gpu`: `nn.TransformerDecoder` on padded data that stays on the device.

An update is one pass over 512 clips under bfloat16 autocast, with mixup, clipping and fused AdamW.
Validation is the loss of every caption, a batched beam search of width 3 without a key/value cache
or a ban on repetition, and this package's CIDEr-D. It writes no files.
"""

import csv
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.captioner import Architecture, Vocabulary
from aac_datasets.captioner.vocabulary import BOS, EOS, PAD
from aac_datasets.metrics import Scorer
from aac_datasets.nn.augmentation import Mixup
from tests.support.captioner import PaddedCaptioner

_BATCH_SIZE, _BEAM, _MAX_TOKENS = 512, 3, 20


class _PaddedSet(NamedTuple):
    frames: Tensor  # (clips, frames, dim)
    lengths: Tensor  # (clips,)
    tokens: Tensor  # (clips, captions, tokens)


def measure_padded_training(
    train_table: Path, val_table: Path, device: str, epoch_count: int, is_small: bool
) -> list[float]:
    """Return the seconds of each epoch, with its validation."""
    vocabulary = Vocabulary.from_captions(t for row in _read_rows(train_table) for t in row[1:])
    train, val = (_load_set(table, vocabulary, device) for table in (train_table, val_table))
    scorer = Scorer([row[1:] for row in _read_rows(val_table)], "cider_d")
    architecture = Architecture(16, 2, 1, 16) if is_small else Architecture()
    network = PaddedCaptioner(architecture, train.frames.shape[2], len(vocabulary)).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), 5e-4, weight_decay=2, fused=True)
    times = []
    for _ in range(epoch_count):
        start = time.perf_counter()
        _train_epoch(network.train(), optimizer, train)
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
            network.eval()
            losses = [network.loss(*val[:2], tokens) for tokens in val.tokens.unbind(1)]
            assert sum(losses).isfinite()
            captions = _search(network, val).tolist()
        scorer.corpus_scores([vocabulary.decode(ids) for ids in captions])
        times.append(time.perf_counter() - start)
    return times


def _read_rows(table: Path) -> list[list[str]]:
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[1:]


def _load_set(table: Path, vocabulary: Vocabulary, device: str) -> _PaddedSet:
    rows = _read_rows(table)
    clips = [torch.from_numpy(np.load(table.with_name(row[0]))) for row in rows]
    ids = [torch.tensor([BOS, *vocabulary.encode(text), EOS]) for row in rows for text in row[1:]]
    return _PaddedSet(
        pad_sequence(clips, batch_first=True).to(device),
        torch.tensor([len(clip) for clip in clips], device=device),
        pad_sequence(ids, batch_first=True).unflatten(0, (len(rows), -1)).to(device),
    )


def _train_epoch(network: PaddedCaptioner, optimizer, data: _PaddedSet) -> None:
    device = data.frames.device
    for rows in torch.randperm(len(data.frames), device=device).split(_BATCH_SIZE):
        tokens = data.tokens[rows, torch.randint_like(rows, data.tokens.shape[1])]
        mixup = Mixup(
            *(part.to(device, non_blocking=True) for part in Mixup.sample(len(rows), 0.4))
        )
        with torch.autocast(device.type, torch.bfloat16):
            loss = network.loss(data.frames[rows], data.lengths[rows], tokens, 0.2, mixup)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def _search(network: PaddedCaptioner, data: _PaddedSet) -> Tensor:
    """Return the (clips, tokens) hypothesis with the highest mean log-probability."""
    count, device = len(data.frames), data.frames.device
    memory = network.projection(data.frames).repeat_interleave(_BEAM, 0)
    lengths = data.lengths.repeat_interleave(_BEAM)
    tokens = torch.full((count * _BEAM, 1), BOS, device=device)
    scores = torch.full((count, _BEAM), -torch.inf, device=device)
    scores[:, 0] = 0
    first_rows = torch.arange(count, device=device) * _BEAM
    while tokens.shape[1] <= _MAX_TOKENS and not (is_done := (tokens == EOS).any(1)).all():
        hidden = network.decode(network.decoder.emb_layer(tokens), memory, lengths)
        log_probs = network.decoder.classifier(hidden[:, -1]).float().log_softmax(1)
        log_probs.masked_fill_(is_done[:, None], -torch.inf)
        log_probs[:, PAD] = torch.where(is_done, 0, -torch.inf)
        scores, best = (scores.view(-1, 1) + log_probs).view(count, -1).topk(_BEAM)
        parents = (first_rows[:, None] + best // log_probs.shape[1]).flatten()
        tokens = torch.cat([tokens[parents], (best % log_probs.shape[1]).view(-1, 1)], 1)
    means = scores / (tokens[:, 1:] != PAD).sum(1).view(count, _BEAM)
    return tokens[first_rows + means.argmax(1), 1:]
