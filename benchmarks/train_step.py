"""Updates of the Clotho captioner in float32, beside `nn.TransformerDecoder` on padded batches.

Both sides get the same shuffled batches of 64 clips, a new one for each step, and do the same
work: dropout, mixup, label smoothing, clipping and fused AdamW. Collation is not timed. Without
dropout, their losses and gradients are compared.
"""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.captioner import Architecture, Batch, Network, Vocabulary, loss_sum
from aac_datasets.captioner.vocabulary import BOS, EOS
from aac_datasets.nn.augmentation import Mixup
from benchmarks.clotho_shapes import make_noise_frames, read_clotho_shapes
from benchmarks.harness import Result, measure_interleaved, measure_seconds
from tests.support.captioner import PaddedCaptioner

CLIPS, STEPS, SMOOTHING, ALPHA = 64, 11, 0.2, 0.4
Example = tuple[Batch, Tensor]  # and its frames, padded


def compute_packed_loss(network: Network, batch: Batch, _: Tensor) -> Tensor:
    total = loss_sum(network, batch, smoothing=SMOOTHING, mixup_alpha=ALPHA)
    return total / batch.target_counts.sum()


def compute_padded_loss(network: PaddedCaptioner, batch: Batch, frames: Tensor) -> Tensor:
    mixup = Mixup.sample(CLIPS, ALPHA)
    return network.loss(frames, batch.frame_lengths, batch.tokens, SMOOTHING, mixup)


def create_equal_networks(
    architecture: Architecture, vocabulary_size: int
) -> tuple[Network, PaddedCaptioner]:
    ours, padded = (
        Network(architecture, 768, vocabulary_size),
        PaddedCaptioner(architecture, 768, vocabulary_size),
    )
    padded.load_state_dict(ours.state_dict())
    return ours, padded


def make_step_timer(network: nn.Module, loss, examples: list[Example]):
    optimizer = torch.optim.AdamW(network.parameters(), 5e-4, weight_decay=2, fused=True)
    remaining = iter(examples)

    def step() -> None:
        loss(network, *next(remaining)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    step()  # allocates the optimiser's state
    return lambda: measure_seconds(step)


def compare_gradients(vocabulary_size: int, example: Example) -> dict[str, float]:
    networks = create_equal_networks(
        replace(Architecture(), dropout=0, projection_dropout=0), vocabulary_size
    )
    losses, gradients = [], []
    for network, loss in zip(networks, (compute_packed_loss, compute_padded_loss), strict=True):
        torch.manual_seed(1)
        losses.append(loss(network, *example))
        losses[-1].backward()
        gradients.append(
            torch.cat([p.grad.flatten() for _, p in sorted(network.named_parameters())])
        )
    errors = {
        name: float(f"{((ours - padded).norm() / padded.norm()).item():.2g}")
        for name, (ours, padded) in (("loss_error", losses), ("gradient_error", gradients))
    }
    if not max(errors.values()) < 1e-4:
        raise RuntimeError(f"The two sides do not compute the same thing: {errors}")
    return errors


def run(scratch: Path) -> Result:
    torch.manual_seed(0)
    lengths, captions, texts = read_clotho_shapes(scratch, "dev")
    vocabulary, examples = Vocabulary.from_captions(texts), []
    for rows in torch.randperm(len(lengths)).split(CLIPS)[: STEPS + 1]:
        clips = make_noise_frames([lengths[row] for row in rows])
        ids = [[BOS, *vocabulary.encode(captions[row][torch.randint(5, ())]), EOS] for row in rows]
        examples.append((Batch.of(clips, ids), pad_sequence(clips, batch_first=True)))
    details = {"vocabulary": len(vocabulary)} | compare_gradients(len(vocabulary), examples[0])
    network, baseline = create_equal_networks(Architecture(), len(vocabulary))
    ours, padded = measure_interleaved(
        make_step_timer(network, compute_packed_loss, examples),
        make_step_timer(baseline, compute_padded_loss, examples),
        rounds=STEPS,
    )
    return Result(ours, padded, f"s per update of {CLIPS} clips", details=details)
