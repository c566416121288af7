from .api import Report as Report
from .api import write_report as write_report
from .evaluation import evaluate as evaluate
from .evaluation import evaluate_runs as evaluate_runs
from .results_table import ResultsTable as ResultsTable
from .results_table import SystemScores as SystemScores
