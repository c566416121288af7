from .base.errors import AacDatasetsError as AacDatasetsError
from .base.tables import Table as Table
from .captioner import Captioner as Captioner
from .datasets import MACS as MACS
from .datasets import AudioCaps as AudioCaps
from .datasets import AudioFolder as AudioFolder
from .datasets import Clotho as Clotho
from .datasets import MusicCaps as MusicCaps
from .datasets import WavCaps as WavCaps
from .datasets.interface import list_datasets_names as list_datasets_names
from .datasets.interface import load_dataset as load_dataset
from .features import MelConfig as MelConfig
from .overlap.comparison import compare as compare
from .recipes.api import train as train
from .recipes.sweep import train_sweep as train_sweep
from .report import evaluate as evaluate
from .report import write_report as write_report
from .retrieval import Retriever as Retriever
from .utils.globals import get_default_ffmpeg_path as get_default_ffmpeg_path
from .utils.globals import get_default_root as get_default_root
from .utils.globals import get_default_ytdlp_path as get_default_ytdlp_path
from .utils.globals import set_default_ffmpeg_path as set_default_ffmpeg_path
from .utils.globals import set_default_root as set_default_root
from .utils.globals import set_default_ytdlp_path as set_default_ytdlp_path

__version__: str
