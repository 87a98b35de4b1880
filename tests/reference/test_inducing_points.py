import numpy as np
import pytest
from scipy.linalg import lapack

import icljax as icl
from icljax.kernels import RBF, Linear

choose = icl.reference.inducing_points


def test_the_order_is_that_of_lapacks_pivoted_cholesky():
    x = np.random.default_rng(0).normal(size=(200, 2))
    matrix = np.exp(-np.sum((x[:, None] - x[None]) ** 2, axis=2) / 2) + x @ x.T
    order = lapack.dpstrf(matrix)[1] - 1
    np.testing.assert_array_equal(choose(RBF() + Linear(), x, 30), x[order[:30]])


def test_ties_go_to_the_first_row_and_timestamps_keep_their_digits():
    x = 1.7e9 + np.array([5.0, 1, 9, 1, 5])
    np.testing.assert_array_equal(choose(RBF(0.01), x, 10), x[:3, None])


def test_rare_rows_of_a_long_table_are_found():
    x = np.zeros((200_000, 2))
    x[[7, 150_000]], x[::2, 1] = [[3, 0], [-3, 0]], -0.0
    assert sorted(choose(RBF(), x, 50)[:, 0]) == [-3, 0, 3]


def test_a_sample_of_a_long_table_covers_it():
    points = np.sort(choose(RBF(10.0), np.arange(200_000) / 200, 200)[:, 0])
    assert len(points) == 200
    assert np.diff(np.r_[0, points, 1000]).max() < 10


@pytest.mark.parametrize(("kernel", "count"), [(Linear(), 3), (Linear(0), 1)])
def test_it_stops_at_the_kernels_rank(kernel, count):
    assert choose(kernel, np.random.default_rng(0).normal(size=(50, 3)), 20).shape == (count, 3)


@pytest.mark.parametrize(
    ("x", "count", "text"),
    [([0, np.nan], 1, "row 1"), ([], 1, "n ≥ 1"), ([0, 1], 0, "count must be")],
)
def test_bad_input(x, count, text):
    with pytest.raises(ValueError, match=text):
        choose(RBF(), x, count)
