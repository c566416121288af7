from .evaluation import evaluate as evaluate
from .runs import train as train
from .synthesizer import Synthesizer as Synthesizer
from .synthesizer import synthesize as synthesize
