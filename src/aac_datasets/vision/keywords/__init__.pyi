from .api import evaluate as evaluate
from .api import predict as predict
from .api import train as train
from .labels import KEYWORDS as KEYWORDS
from .scores import KeywordScores as KeywordScores
