"""Speech from a silent video of the lips: train a model, synthesize with it, and evaluate it."""

import lazy_loader

# __init__.pyi lists the exports. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
