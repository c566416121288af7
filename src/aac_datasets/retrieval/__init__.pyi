from .evaluation import Ranking as Ranking
from .index import Hit as Hit
from .index import SearchIndex as SearchIndex
from .retriever import Retriever as Retriever
