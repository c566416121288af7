"""Building blocks that the networks share: packing, a Transformer decoder, search, augmentation."""
