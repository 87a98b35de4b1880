"""The limits on how many strings may be compared with each other."""

from icljax._core.limits import check_count, check_memory

_MOST_PAIRS, _MOST_COMPARISONS = 10**8, 10**11


def check_pairs(job: str, pairs: int, matrices: int, length: int = 1) -> None:
    """For a job that holds so many float64 matrices, and compares `length` tokens of a string."""
    advice = "Use fewer strings."
    check_memory(job, 8 * matrices * pairs, advice)
    check_count(job, pairs, "pairs of strings", _MOST_PAIRS, advice)
    advice = "Use fewer or shorter strings."
    check_count(job, pairs * length**2, "comparisons of tokens", _MOST_COMPARISONS, advice)
