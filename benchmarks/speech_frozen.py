"""Ten epochs of Whisper's decoder on a frozen encoder, against a plain transformers loop.

Both sides load the model, encode each clip once, take the same batches and rates, validate after
each epoch, average the checkpoints and save the result. Ours also writes the encoder's output to
an empty cache.
"""

from pathlib import Path

import numpy as np
import soundfile
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from aac_datasets.base.tables import write_csv
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.speech.transcription import read_speech, training
from aac_datasets.training.module import compute_inverse_sqrt_decay
from benchmarks.harness import Result, get_real_data_directory, measure_seconds

MODEL = "openai/whisper-tiny"
TRAIN, VAL, BATCH, EPOCHS, LEARNING_RATE, WARM_UP = 16, 2, 8, 10, 1e-5, 2

Clips = list[tuple[str, str]]


def run(scratch: Path) -> Result:
    table = read_speech("librispeech:train-clean-5", root=get_real_data_directory() / "librispeech")
    texts = [captions[0] for captions in table.values("captions")]
    clips = list(zip(table.get_audio_paths(), texts, strict=True))[::2]
    train, val = clips[:TRAIN], clips[TRAIN : TRAIN + VAL]
    model_directory, our_losses, baseline_losses = resolve_model_directory(MODEL), [], []
    ours = measure_seconds(
        lambda: our_losses.extend(_train_ours(model_directory, train, val, scratch))
    )
    baseline = measure_seconds(
        lambda: baseline_losses.extend(_train_baseline(model_directory, train, val, scratch))
    )
    difference = float(np.abs(np.array(our_losses) - baseline_losses).max())
    if difference > 1e-3:
        raise RuntimeError(
            f"The two sides did not do the same work: {our_losses} against {baseline_losses}"
        )
    details = {"clips": TRAIN + VAL, "largest_difference_in_loss": float(f"{difference:.2g}")}
    return Result(ours, baseline, "s", details=details)


def _train_ours(
    model_directory: Path, train: Clips, val: Clips, scratch: Path
) -> list[tuple[float, float]]:
    sets = {"train": scratch / "train.csv", "val": scratch / "val.csv"}
    for path, clips in zip(sets.values(), (train, val), strict=True):
        write_csv(path, ("file_name", "text"), clips)
    settings = {
        "model": model_directory,
        "encoder.frozen": True,
        "batch_size": BATCH,
        "epochs": EPOCHS,
    }
    settings |= {"rate": LEARNING_RATE, "warm_up": WARM_UP}
    run = training.train(scratch / "run", **sets, root=scratch, device="cpu", settings=settings)
    return [(row["train_loss"], row["val_loss"]) for row in run.log()]


def _train_baseline(
    model_directory: Path, train: Clips, val: Clips, scratch: Path
) -> list[tuple[float, float]]:
    processor = WhisperProcessor.from_pretrained(model_directory, language="en", task="transcribe")
    model = WhisperForConditionalGeneration.from_pretrained(model_directory)
    model.freeze_encoder()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: compute_inverse_sqrt_decay(n, WARM_UP)
    )
    audio = [soundfile.read(path, dtype="float32")[0] for path, _ in train + val]
    features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    with torch.no_grad():
        encoder = model.get_encoder().eval()
        states = torch.cat([encoder(batch).last_hidden_state for batch in features.split(BATCH)])
    texts = [f" {text}" for _, text in train + val]

    def compute_loss(rows: np.ndarray) -> tuple[torch.Tensor, int]:
        tokens = processor.tokenizer([texts[r] for r in rows], padding=True, return_tensors="pt")
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:].clone()
        labels[:, :3] = -100  # the prompt
        inputs = tokens.input_ids[:, :-1]
        output = model(
            encoder_outputs=(states[rows],),
            decoder_input_ids=inputs,
            labels=labels,
            use_cache=False,
        )
        return output.loss, int((labels >= 0).sum())

    losses, sums = [], [torch.zeros_like(p) for p in trained]
    for epoch in range(EPOCHS):
        model.train()
        terms = []
        for rows in np.random.default_rng([0, 0, epoch]).permutation(TRAIN).reshape(-1, BATCH):
            optimizer.zero_grad()
            loss, count = compute_loss(rows)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 5)
            optimizer.step()
            schedule.step()
            terms.append((loss.item(), count))
        model.eval()
        with torch.no_grad():
            val_loss = compute_loss(np.arange(TRAIN, TRAIN + VAL))[0].item()
            for total, parameter in zip(sums, trained, strict=True):
                total += parameter
        means, counts = zip(*terms, strict=True)
        losses.append((float(np.average(means, weights=counts)), val_loss))
    for total, parameter in zip(sums, trained, strict=True):
        parameter.data = total / EPOCHS
    model.save_pretrained(scratch / "plain")
    return losses
