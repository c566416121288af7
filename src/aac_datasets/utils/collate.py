from aac_datasets.datasets.collate import AdvancedCollate, BasicCollate

__all__ = ["AdvancedCollate", "BasicCollate"]
