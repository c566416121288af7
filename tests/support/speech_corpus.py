"""A synthetic speech corpus whose three words are sine tones, and a tiny Whisper model."""

import numpy as np
import soundfile
import torch

from aac_datasets.base.tables import write_csv

PITCHES = {"do": 300, "re": 900, "mi": 2700}
_SPECIAL_TOKENS = (
    "endoftext startoftranscript en fr translate transcribe nospeech notimestamps".split()
)


def write_whisper(directory):
    """Save a Whisper model with random weights, a byte-level vocabulary and a 2 s window."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    special_tokens = [f"<|{name}|>" for name in _SPECIAL_TOKENS]
    vocabulary = {
        token: index for index, token in enumerate(sorted(ByteLevel.alphabet()) + special_tokens)
    }
    end, start, english, french, translate, transcribe, _, no_timestamps = range(256, 264)
    token_ids = {"eos_token_id": end, "pad_token_id": end, "bos_token_id": end}
    token_ids |= {"decoder_start_token_id": start, "begin_suppress_tokens": [end]}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary),
        d_model=32,
        max_source_positions=100,
        max_target_positions=40,
        init_std=0.1,
        **{
            f"{part}_{name}": size
            for part in ("encoder", "decoder")
            for name, size in sizes.items()
        },
        **token_ids,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|fr|>": french},
        task_to_id={"translate": translate, "transcribe": transcribe},
        no_timestamps_token_id=no_timestamps,
        **token_ids,
    )
    model.save_pretrained(directory)
    tokenizer = transformers.WhisperTokenizer(
        vocabulary, [], extra_special_tokens=special_tokens[1:]
    )
    feature_extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    transformers.WhisperProcessor(feature_extractor, tokenizer).save_pretrained(directory)
    return directory


def synthesize_word(word, rng, sample_rate=8000):
    time = np.arange(int(sample_rate * rng.uniform(0.3, 0.6))) / sample_rate
    tone = np.sin(2 * np.pi * PITCHES[word] * rng.uniform(0.97, 1.03) * time)
    return 0.3 * tone + 0.003 * rng.standard_normal(len(time))


def write_speech_corpus(directory, sizes=(("train", 12), ("val", 3), ("test", 6))):
    """Write a CSV and its audio for each (role, clip count) in `sizes`. Return the CSVs by role."""
    rng, paths = np.random.default_rng(0), {}
    directory.mkdir(parents=True, exist_ok=True)
    for role, count in sizes:
        rows = [(f"{role}{index}.wav", list(PITCHES)[index % 3]) for index in range(count)]
        for name, word in rows:
            soundfile.write(directory / name, synthesize_word(word, rng), 8000)
        paths[role] = directory / f"{role}.csv"
        write_csv(paths[role], ("file_name", "text"), rows)
    return paths
