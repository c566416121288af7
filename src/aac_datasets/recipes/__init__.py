"""What the systems that train from a recipe share: `aac-datasets train`, up to the model.

api, sweep    the entry points
files         finds a recipe and its system, and applies the overrides to `settings`
runs          validates and drives one run, or those of a sweep; each system subclasses it
data          the clip tables, checked for leakage; `caveats` qualifies their scores
encoder       the frozen encoder of a run
frames        the cached frames, in device memory if they fit
"""
