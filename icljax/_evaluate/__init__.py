"""Scores on fresh tasks, for evaluation and as training losses."""

from icljax._evaluate._checks import check
from icljax._evaluate._map import Plan, map_tasks, together
from icljax._evaluate._table import Table
from icljax._evaluate._tasks import evaluate, scorer
