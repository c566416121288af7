"""Tiny transformers audio models with random weights, and the published front ends."""

import warnings

import torch

_SPEECH_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "conv_dim": [8] * 7,
}
_SMALL_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def _save_model(model, directory):
    """Perturb every tensor first, so that no norm is the identity and no bias is zero."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_(
                0.1 * (torch.rand_like if "running_var" in name else torch.randn_like)(tensor)
            )
    model.save_pretrained(directory)
    return directory


def write_clap(directory, is_fused=False):
    """Write a CLAP model with its processor: frames of 32 values, and joint vectors of 12."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    audio = {"patch_embeds_hidden_size": 4, "hidden_size": 32, "depths": [1, 1, 2, 2]}
    audio |= {"num_attention_heads": [1] * 4, "enable_fusion": is_fused, "aff_block_r": 2}
    text = {"vocab_size": len(tokens), "hidden_size": 16, **_SMALL_SIZES}
    config = transformers.ClapConfig(text_config=text, audio_config=audio, projection_dim=12)
    extractor = transformers.ClapFeatureExtractor(
        frequency_min=50, truncation="fusion" if is_fused else "rand_trunc"
    )
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.RobertaTokenizer(vocab=vocabulary, merges=[])
    transformers.ClapProcessor(extractor, tokenizer).save_pretrained(directory)
    torch.manual_seed(0)
    return _save_model(transformers.ClapModel(config), directory)


def write_ast(directory, max_length=1024):
    """Write an AST classifier for `max_length` Mel frames, with frames of 8 values."""
    import transformers

    with warnings.catch_warnings(action="ignore"):  # about Kaldi's empty band
        transformers.ASTFeatureExtractor(max_length=max_length).save_pretrained(directory)
    config = transformers.ASTConfig(hidden_size=8, max_length=max_length, **_SMALL_SIZES)
    torch.manual_seed(0)
    return _save_model(transformers.ASTForAudioClassification(config), directory)


def write_speech_model(directory, family, **settings):
    """Write a model of the `family` Wav2Vec2, Hubert or WavLM, with frames of 16 values."""
    import transformers

    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    config = getattr(transformers, f"{family}Config")(**_SPEECH_SIZES, **settings)
    torch.manual_seed(0)
    return _save_model(getattr(transformers, f"{family}ForCTC")(config), directory)
