"""Tiny fakes of FENSE's two models, with random weights in the published file formats."""

import hashlib
import io
import string

import torch

from aac_datasets.base.manifests import load_manifest

DETECTOR_URL = "https://github.com/stand-in/releases/download/V0.1/stand_in_detector.ckpt"
_LETTERS = string.ascii_lowercase + string.digits
_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "'", *_LETTERS]
_VOCABULARY += [f"##{letter}" for letter in _LETTERS]


def install_fake_fense_models(publisher, directory, sentence_model=None):
    """Save the fakes in `directory`, point the manifest at them, and return the detector."""
    from transformers import BertConfig, BertModel, BertTokenizer

    config = BertConfig(
        vocab_size=len(_VOCABULARY),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        initializer_range=0.5,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(config).save_pretrained(directory)
        network = torch.nn.ModuleDict({"encoder": BertModel(config), "clf": torch.nn.Linear(16, 6)})
        torch.nn.init.normal_(network["clf"].weight, std=2)
    BertTokenizer({token: n for n, token in enumerate(_VOCABULARY)}).save_pretrained(directory)
    state = network.state_dict() | {"encoder.embeddings.position_ids": torch.arange(512)[None]}
    checkpoint = io.BytesIO()
    torch.save({"model_type": str(directory), "num_classes": 6, "state_dict": state}, checkpoint)
    publisher.mirror.add(DETECTOR_URL, checkpoint.getvalue())
    corenlp = load_manifest("metrics")["corenlp"]
    (publisher.manifests / "metrics.toml").write_text(
        f"[corenlp]\nurl = '{corenlp['url']}'\njars = {corenlp['jars']}\n"
        f"[sentence_model]\nid = '{sentence_model or directory}'\n"
        f"[error_detector]\nurl = '{DETECTOR_URL}'\n"
        f"checksum = 'sha256:{hashlib.sha256(checkpoint.getvalue()).hexdigest()}'\n"
    )
    return network.eval()
