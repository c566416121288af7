"""The trainer, exact resuming, distributed training, checkpoint averaging and the run directory.

Independent of any model: a system implements `Course` and passes it to `fit`.
"""

import lazy_loader

# __init__.pyi lists the exports. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
