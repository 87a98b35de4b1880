import jax
import numpy as np
import pytest

import icljax as icl


def test_plain_meanings_are_converted():
    prompt = icl.Prompt([0, 1, 2], np.array([[1], [2], [3]]), query=0.5, mask=[1, 1, 0])
    assert (prompt.x.shape, prompt.y.shape, prompt.query.shape) == ((3, 1), (3,), (1, 1))
    assert prompt.x.dtype == prompt.y.dtype == np.float32
    assert prompt.size == 2
    assert icl.Prompt(np.ones((3, 2)), np.ones(3), [1, 2]).query.shape == (1, 2)
    assert icl.Prompt(np.ones((3, 2)), np.ones(3), []).query.shape == (0, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones(4)}, r"y has shape \(4,\), but x has shape \(3, 2\)"),
        ({"y": np.ones((2, 3))}, r"y has shape \(2, 3\)"),
        ({"query": np.ones((2, 3))}, r"query has shape \(2, 3\).*\(m, 2\)"),
        ({"query": np.ones(4)}, "query has shape"),
        ({"mask": [True]}, "mask has shape"),
        ({"mask": [0, 1, 2]}, "not indices"),
        ({"x": [[1, 2], [3]]}, "rectangular"),
        ({"y": ["a", "b", "c"]}, "real numbers"),
        ({"y": np.ones(3) * 1j}, "must be real"),
    ],
)
def test_other_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        icl.Prompt(**{"x": np.ones((3, 2)), "y": np.ones(3), "query": np.ones((1, 2))} | change)


def test_a_batch_needs_vmap():
    batch = icl.Prompt(np.ones((5, 3, 2)), np.ones((5, 3)), np.ones((5, 1, 2)))
    assert jax.vmap(icl.reference.least_squares)(batch).mean.shape == (5, 1)
    with pytest.raises(ValueError, match="vmap"):
        icl.reference.least_squares(batch)


def test_a_task_checks_its_answers():
    with pytest.raises(ValueError, match="target has shape"):
        icl.Task(icl.Prompt([0], [0], [1, 2]), target=[1])


def test_float32_warns_when_it_merges_points():
    times = 1.7e9 + 5 * np.arange(20)
    with pytest.warns(RuntimeWarning, match="blurs the values of x") as caught:
        icl.Prompt([*times, np.nan], np.ones(21), [0], mask=np.arange(21) < 20)
    assert caught[0].filename == __file__
    assert icl.Prompt(np.c_[times - times[0], 0 * times + 0.1], np.ones(20), [0, 0]).dim == 2


TIMES = 1_700_000_000 + 10 * np.arange(32)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda: {"x": TIMES.astype(np.int32)}, "x"),
        (lambda: {"x": jax.numpy.asarray(TIMES)}, "x"),
        (lambda: {"x": (1000 * TIMES).tolist()}, "x"),
        (lambda: {"x": np.append(TIMES[1:], 0)}, "x"),
        (lambda: {"y": TIMES.astype(np.uint32)}, "y"),
        (lambda: {"x": 1.7e9 + 128 * np.arange(32), "query": [1_700_000_060]}, "query"),
        (lambda: {"x": np.float32(1.7e9 + 128 * np.arange(32)), "query": [1_700_000_060]}, "query"),
    ],
)
def test_blurred_integers_warn_too(change, name):
    with pytest.warns(RuntimeWarning, match=f"blurs the values of {name}"):
        icl.Prompt(**{"x": np.arange(32), "y": np.arange(32), "query": [1]} | change())


@pytest.mark.filterwarnings("error")
def test_harmless_rounding_is_silent():
    assert icl.Prompt([0.1], [0.3], [0.1000001]).size == 1
    assert icl.Prompt([0.1, 0.7], [0.3, 0.1 + 0.2], [0.2, 0.2 + 1e-9, 1e9 + 0.5]).size == 2
    assert icl.Prompt(np.append(np.linspace(0, 1, 9), 1e12 + 1), np.ones(10), [0]).size == 10


def test_large_integers_do_not_wrap_around():
    prompt = icl.Prompt([0, 2**40], np.array([2**33, 0], np.uint64), query=[2**32])
    assert (prompt.x[1, 0], prompt.y[0], prompt.query[0, 0]) == (2.0**40, 2.0**33, 2.0**32)


def test_float64_warns_of_nanoseconds(x64):
    with pytest.warns(RuntimeWarning, match="float64 blurs"):
        icl.Prompt(10**18 + np.arange(500), np.ones(500), [0])


def test_a_label_is_a_vector_only_if_it_has_two_numbers_or_more():
    assert icl.Prompt([0, 1], [[1], [2]], [0]).y.shape == (2,)
    prompt = icl.Prompt([0, 1], [[1, 2, 3], [4, 5, 6]], [0], mask=[True, False])
    assert (prompt.y.shape, prompt.outputs, prompt.size) == ((2, 3), 3, 1)
    assert icl.Task(prompt, [[1, 2, 3]]).target.shape == (1, 3)
    with pytest.raises(ValueError, match=r"must be \(1, 3\)"):
        icl.Task(prompt, [1])
    with pytest.raises(ValueError, match=r"must be \(1,\)"):
        icl.Task(icl.Prompt([0, 1], [1, 2], [0]), [[1, 2]])


def test_a_sequence_takes_its_next_input_in_either_way():
    for prompt in icl.Prompt.sequence([5, 6], [1, 2, 3]), icl.Prompt.sequence([5, 6], [1, 2], [3]):
        assert (prompt.x.tolist(), prompt.query.tolist()) == ([[1], [2]], [[3]])
    with pytest.raises(ValueError, match="y has shape"):
        icl.Prompt.sequence([5, 6], [1, 2, 3, 4])
    batch = jax.vmap(icl.Task.sequence)(np.zeros((4, 7, 2)))
    assert (batch.prompt.x.shape, batch.target.shape) == ((4, 6, 0), (4, 1, 2))


def test_the_target_of_a_padded_sequence_is_its_last_real_step():
    task = icl.Task.sequence([1, np.nan, 2, 3, np.nan], mask=[1, 0, 1, 1, 0])
    assert (task.prompt.y[task.prompt.mask].tolist(), task.target.tolist()) == ([1, 2], [3])


def test_a_gap_or_a_blurred_value_in_a_sequence_is_named():
    with pytest.raises(ValueError, match="y is nan at step 1"):
        icl.Prompt.sequence([1, np.nan, 2])
    with pytest.raises(ValueError, match=r"x is .*inf.* at step 0"):
        icl.Prompt.sequence([1, 2], [np.inf, 0, 1])
    with pytest.warns(RuntimeWarning, match="blurs the values of x"):
        icl.Prompt.sequence([1, 2, 3], 1.7e9 + np.arange(4))
