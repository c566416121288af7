from .prediction import predict as predict
from .results import Result as Result
from .training import train as train
