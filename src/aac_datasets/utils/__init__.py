"""The `utils` import paths of aac-datasets 0.7."""

import lazy_loader

# Lazy, so that `utils.globals` and `utils.audioset_mapping` do not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
