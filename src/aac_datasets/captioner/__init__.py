"""Audio captioning with CNext-trans and CoNeTTE: the network, its loss, and inference."""

from aac_datasets.captioner.batch import Batch
from aac_datasets.captioner.captioner import Captioner
from aac_datasets.captioner.export import export_model
from aac_datasets.captioner.generation import Candidate
from aac_datasets.captioner.job import Caption, ClipCandidates
from aac_datasets.captioner.model import Model
from aac_datasets.captioner.network import Architecture, Network, caption_losses, loss_sum
from aac_datasets.captioner.saving import save_run
from aac_datasets.captioner.search import Search, beam_search
from aac_datasets.captioner.similarity import DualEncoder
from aac_datasets.captioner.vocabulary import Vocabulary, words

__all__ = [
    "Architecture",
    "Batch",
    "Candidate",
    "Caption",
    "Captioner",
    "ClipCandidates",
    "DualEncoder",
    "Model",
    "Network",
    "Search",
    "Vocabulary",
    "beam_search",
    "caption_losses",
    "export_model",
    "loss_sum",
    "save_run",
    "words",
]
