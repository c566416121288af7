"""The README.md of an export: a model card with the Hugging Face Hub's YAML front matter."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from aac_datasets.captioner.model import PRIVATE_DATA, Model
from aac_datasets.captioner.provenance import Provenance, PublicResult
from aac_datasets.captioner.reranker import RERANKER_FILE
from aac_datasets.captioner.search import Search
from aac_datasets.corpora import CORPORA
from aac_datasets.encoders.identity import UNKNOWN

_PRETRAINING_DESCRIPTIONS = {
    "AS": "AudioSet, including the clips of AudioCaps' test set",
    "AS-AC": "AudioSet without the clips of AudioCaps",
    "none": "nothing: it has no trained weights",
    UNKNOWN: "unknown data, which may include any test set",
}
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&$~#!@]|:(?=//)")


class EncoderSummary(NamedTuple):
    """How the users of an export get its encoder.

    Attributes:
        parameter_count: None if it is unknown.
        is_included: Whether the export has its weights.
        required_option: `weights` or `encoder`, if the users must supply that argument.
        is_tuned: Whether the run trained some of its stages.
    """

    parameter_count: int | None
    is_included: bool
    required_option: str | None
    is_tuned: bool = False


def render_model_card(model: Model, encoder: EncoderSummary, provenance: Provenance) -> str:
    """Return the Markdown text of the card."""
    metadata = yaml.safe_dump(_build_metadata(model, provenance), sort_keys=False)
    blocks = [
        f"---\n{metadata}---",
        "# Audio captioner",
        "This model describes a sound in one sentence. It runs with the `aac_datasets` package.",
        *_iter_usage_blocks(encoder),
        *_iter_architecture_blocks(model, encoder),
        *_iter_data_blocks(provenance),
        "## Scores",
        *(block for result in provenance.results for block in _iter_result_blocks(result)),
    ]
    if not provenance.results:
        blocks.append("No test set was scored.")
    return "\n\n".join(blocks) + "\n"


def _build_metadata(model: Model, provenance: Provenance) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "library_name": "aac-datasets",
        "pipeline_tag": "audio-text-to-text",
        "tags": ["audio", "audio-captioning"],
        "license": "other",
    }
    results = [
        {
            "task": {"type": "audio-captioning"},
            "dataset": {"name": result.name, "type": re.sub(r"\W+", "-", result.name).strip("-")},
            "metrics": [{"type": name, "value": value} for name, value in result.scores.items()],
        }
        for result in provenance.results
        if not result.caveats  # the Hub would show the scores without them
    ]
    if results:
        metadata["model-index"] = [{"name": f"{model.encoder.name} captioner", "results": results}]
    return metadata


def _iter_usage_blocks(encoder: EncoderSummary) -> Iterator[str]:
    option = encoder.required_option
    yield "## How to load it"
    yield "`MODEL` is this directory, or its Hub id such as `user/name` or `user/name@revision`."
    argument, flag = (f', {option}="..."', f" --{option} ...") if option else ("", "")
    yield (
        "```python\nfrom aac_datasets import Captioner\n\n"
        f'print(Captioner.load("MODEL"{argument}).caption("clip.wav"))\n```'
    )
    yield (
        f"```bash\naac-datasets caption clip.wav --model MODEL{flag}\n"
        f"aac-datasets train --init MODEL{flag} --train train.csv --val val.csv --out tuned\n```"
    )
    if option:
        yield f"The encoder is not included. Ask the author for it, and give it as `{option}`."


def _iter_architecture_blocks(model: Model, encoder: EncoderSummary) -> Iterator[str]:
    architecture, identity, search = model.network.architecture, model.encoder, model.search
    decoder_count = sum(parameter.numel() for parameter in model.network.parameters())
    encoder_count = encoder.parameter_count
    rows = {
        "Encoder": f"{identity.name} ({identity.architecture}), {identity.dim} values per frame"
        + (", tuned on the training data" if encoder.is_tuned else "")
        + (", included in this export" if encoder.is_included else ""),
        "Encoder pretrained on": "; ".join(
            _PRETRAINING_DESCRIPTIONS.get(label, label) for label in identity.training_sets
        ),
        "Decoder": f"A linear projection and a Transformer decoder: {architecture.layers} "
        f"layer(s), width {architecture.width}, {architecture.heads} head(s), feed-forward "
        f"dimension {architecture.feedforward}",
        "Vocabulary": f"{len(model.vocabulary):,} tokens",
        "Tasks": ", ".join(model.vocabulary.tasks) or "none",
        "Search": _format_search(search),
        "Decoder parameters": f"{decoder_count:,}",
        "Encoder parameters": "not recorded" if encoder_count is None else f"{encoder_count:,}",
    }
    reranker_count = model.reranker.parameter_count if model.reranker else 0
    if model.reranker:
        rows["Reranker"] = (
            f"{reranker_count:,} parameters. {RERANKER_FILE} lists {len(model.reranker.table):,} "
            "words and phrases that are frequent in the training captions"
        )
    if encoder_count is not None:
        rows["Total parameters"] = f"{decoder_count + reranker_count + encoder_count:,}"
    yield "## Architecture"
    yield _format_table(("Property", "Value"), *rows.items())


def _iter_data_blocks(provenance: Provenance) -> Iterator[str]:
    rows = []
    for source in provenance.trained_on:
        if corpus := CORPORA.get(source.partition(":")[0]):
            rows.append((source, corpus.manifest["licence"], corpus.manifest["citation"]))
        else:
            terms = "Ask the author." if source == PRIVATE_DATA else "Unknown."
            rows.append((source, terms, ""))
    yield "## Training data and licence terms"
    yield (
        "The model, or one that it was tuned from, was trained on all or part of the data below. "
        "Their terms, and those of the encoder, may restrict its use."
    )
    yield _format_table(("Data", "Terms", "Citation"), *rows)
    yield (
        "The export lists no clips, so a test set cannot be compared with them one by one. "
        "`vocabulary.json` has every word of the training captions, sorted."
    )


def _iter_result_blocks(result: PublicResult) -> Iterator[str]:
    size = "" if result.clip_count is None else f", {result.clip_count:,} clips"
    yield f"### {_escape_markdown(result.name)}{size}"
    rows = (
        (name, f"{value:.4f}", " to ".join(f"{x:.4f}" for x in result.intervals.get(name, ())))
        for name, value in result.scores.items()
    )
    yield _format_table(("Metric", "Score", "Bootstrap interval over clips"), *rows)
    if result.caveats:
        yield "\n".join(f"- **Caveat:** {_escape_markdown(text)}" for text in result.caveats)


def _format_table(header: tuple[str, ...], *rows: tuple[str, ...]) -> str:
    lines = (header, ("---",) * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in lines)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _format_search(search: Search) -> str:
    method = {
        "beam": f"Beam {search.beam}",
        "sample": f"Sampling at temperature {search.temperature:g} and top-p {search.top_p:g}",
        "rerank": f"Beam {search.beam} and {search.num_samples} samples, reranked",
    }[search.decoding]
    return f"{method}, {search.min_tokens} to {search.max_tokens} tokens"
