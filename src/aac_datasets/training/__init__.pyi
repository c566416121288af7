from .distributed import Ranks as Ranks
from .distributed import joined_ranks as joined_ranks
from .module import Course as Course
from .module import LoopSettings as LoopSettings
from .run_directory import RunFolder as RunFolder
from .run_directory import start_run as start_run
from .trainer import Outcome as Outcome
from .trainer import fit as fit
