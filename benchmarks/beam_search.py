"""Embeddings of 64 Clotho-length clips to tokens, with CoNeTTE's size and search, in float32.

The peer is CoNeTTE's own decoder and search. Each side runs in a fresh process, and is timed once
it has searched two clips. The weights are synthetic, with an eos bias that ends captions at about
Clotho's length: longer ones would favour us. Every hypothesis must have the peer's tokens.
"""

import sys
from pathlib import Path

import torch

from benchmarks.clotho_shapes import make_noise_frames, read_clotho_shapes
from benchmarks.harness import Result, get_peer_python, measure_interleaved, run_script
from tests.support.captioner import make_decoder_state

CLIPS, VOCABULARY, EOS_BIAS = 64, 19_788, 6.2

TIMED = """
generate_tokens(clips[:2])
start = time.perf_counter()
tokens = generate_tokens(clips)
print(json.dumps([time.perf_counter() - start, [sorted(beam) for beam in tokens]]))
"""

OURS = """
import json, sys, time, torch
from aac_datasets.captioner import Architecture, Search, beam_search
from aac_datasets.captioner.model import load_network

state, clips, size, task, repeatable = torch.load(sys.argv[1])
network = load_network(state, Architecture(), 768, size, "the weights")

def generate_tokens(clips):
    frames, lengths = torch.cat(clips), torch.tensor([len(clip) for clip in clips])
    beams = beam_search(network, frames, lengths, [task] * len(clips), Search(), repeatable)
    return [[h.tokens + [0] * (20 - len(h.tokens)) for h in beam] for beam in beams]
"""

PEER = """
import importlib.util, json, sys, time, torch
from torch.nn.functional import linear, pad

# Not run: the package's own __init__ imports its whole training stack.
sys.modules["conette"] = importlib.util.module_from_spec(importlib.util.find_spec("conette"))
from conette.nn.decoders.aac_tfmer import AACTransformerDecoder
from conette.nn.decoding.beam import generate

state, clips, size, task, repeatable = torch.load(sys.argv[1])
decoder = AACTransformerDecoder(size, 1, 2, 0).eval()
projection = state.pop("projection.2.weight"), state.pop("projection.2.bias")
state = {key.removeprefix("decoder."): state[key] for key in state}
decoder.load_state_dict(decoder.state_dict() | state)
banned = ~torch.isin(torch.arange(size), torch.tensor(repeatable))

@torch.inference_mode()
def generate_tokens(clips):
    frames = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    padding = torch.arange(frames.shape[1]) >= torch.tensor([[len(clip)] for clip in clips])
    audio = linear(frames, *projection).relu().transpose(1, 2)
    tokens = generate(decoder, 0, task, 2, size, audio, padding, 3, 3, 20, banned)[2]
    return pad(tokens, (0, 20 - tokens.shape[2])).tolist()
"""


def run(scratch: Path) -> Result:
    torch.manual_seed(0)
    clips = make_noise_frames(read_clotho_shapes(scratch, "eval")[0][:CLIPS])
    state, inputs = make_decoder_state(VOCABULARY), scratch / "inputs.pt"
    state["decoder.classifier.bias"][2] = EOS_BIAS
    torch.save([state, clips, VOCABULARY, 19_781, list(range(4, 128))], inputs)
    beams = {}

    def measure_side(python: Path | str, script: str) -> float:
        seconds, beams[script] = run_script(python, script + TIMED, inputs)
        return seconds

    ours, peer = measure_interleaved(
        lambda: measure_side(sys.executable, OURS),
        lambda: measure_side(get_peer_python(), PEER),
        rounds=3,
    )
    tokens, expected = map(torch.tensor, beams.values())
    if mismatch_count := int((tokens != expected).flatten(1).any(1).sum()):
        raise RuntimeError(
            f"{mismatch_count} of {CLIPS} clips have tokens that differ from the peer's."
        )
    details = {
        "identical_hypotheses": tokens.shape[:2].numel(),
        "distinct": len(tokens.flatten(0, 1).unique(dim=0)),
        "mean_tokens": round((tokens != 0).sum(2).float().mean().item(), 1),
    }
    return Result(ours, peer, f"s for {CLIPS} clips", details=details)
