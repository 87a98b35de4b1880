"""Scores on fresh tasks, for evaluation and as training losses."""

from icljax._evaluate._table import Table
from icljax._evaluate._tasks import evaluate, scorer
