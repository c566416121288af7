from .collate import AdvancedCollate as AdvancedCollate
from .collate import BasicCollate as BasicCollate
