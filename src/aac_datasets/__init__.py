"""Audio captioning for PyTorch: download, de-duplicate, load, embed, train and score."""

import lazy_loader

from aac_datasets.base.version import __version__ as __version__

# __init__.pyi lists the exports. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
