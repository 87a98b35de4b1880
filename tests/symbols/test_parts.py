import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import optimize, special

import icljax as icl
from icljax import symbols

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("labels", "example"),
    [
        ({"ABA": 1, "BAB": -1}, "'aba'"),
        ({"ABp": 1, "ABC": -1}, "'abp'"),
        ({"Aq": 1, "pB": -1}, "'pq'"),
        ({"AB>": "A", "BA>": "A"}, "'ab>'"),
        ({("if", "A"): 1, ("A", "B"): -1}, r"\('if', 'a'\)"),
    ],
)
def test_contradictory_templates_are_refused_with_an_example(labels, example):
    with pytest.raises(ValueError, match=f"both give {example}"):
        symbols.sample(KEY, labels, 2, symbols.Substitution(9))


@pytest.mark.parametrize(
    "labels", [{"Ap": 1, "pB": -1}, {"AB>": "A", "BA>": "B"}, symbols.majority()]
)
def test_consistent_templates_are_not(labels):
    assert sum(map(len, symbols.sample(KEY, labels, 31, symbols.Substitution(9)).values())) == 31


@pytest.mark.parametrize("options", [{}, {"zipf": 1.5}, {"zipf": 1, "cluster": 3}])
def test_a_law_is_its_weights_given_that_the_symbols_differ(options):
    law, weights = symbols.Substitution("abpcde", **options), {}
    for (i, a), (j, b) in itertools.permutations(enumerate("abpcde"), 2):
        if "p" not in (a, b) and i // (law.cluster or 6) == j // (law.cluster or 6):
            weights[a, b, "p", a] = ((i + 1) * (j + 1)) ** -law.zipf
    chances = {text: weight / sum(weights.values()) for text, weight in weights.items()}
    drawn = collections.Counter(symbols.sample(KEY, {"ABpA": 1}, 20_000, law)["ABpA"])
    assert {text: count / 20_000 for text, count in drawn.items()} == pytest.approx(
        chances, abs=0.01
    )
    most = max(sum(p for text, p in chances.items() if s in text) for s in "abcde")
    assert law.diversity({"ABpA": 1}) == pytest.approx(1 / most)
    with pytest.raises(ValueError, match="too few"):
        symbols.sample(KEY, {"ABCDEFp": 1}, 1, law)


def test_the_kernel_is_the_sum_over_every_score():
    beta, gamma, key_query, value_output = 0.7, 1.3, 0.4, 0.6
    index = np.array(list(itertools.product(range(3), repeat=7)))
    scores, chances = 3**0.5 * (index - 1.0), np.array([1 / 6, 2 / 3, 1 / 6])[index].prod(axis=1)

    def overlap(a, b):
        return np.equal.outer(a, b) + gamma**2 * np.eye(3)

    def inner(a, b):
        p, q = (
            special.softmax(
                beta * (scores[:, x] + gamma * scores[:, 4:])[:, None] + key_query * overlap(x, x),
                2,
            )
            for x in (a, b)
        )
        first = np.einsum("s,sij,jl,sil", chances, p, overlap(a, b), q)
        second = np.einsum("s,sij,jl,t,til", chances, p, overlap(a, b), chances, q, optimize=True)
        return (first + value_output**2 * second) / 3

    texts = [[0, 1, 0], [1, 2, 2], [2, 0, 1], [3, 3, 3], [1, 0, 3]]
    j = np.array([[inner(a, b) for b in texts] for a in texts])
    expected = np.exp(j - np.add.outer(np.diag(j), np.diag(j)) / 2)
    found = symbols.FrozenKernel(beta, gamma, key_query, value_output)(texts)
    np.testing.assert_allclose(found, expected, atol=1e-12)
    row = symbols.FrozenKernel()(["aba"], ["cdc", "cdd", "aca", "abb", "bab"])[0]
    np.testing.assert_allclose(row, [0.223087, 0.217316, 0.646226, 0.653017, 0.419671], atol=1e-6)


def test_the_sampled_kernel_is_close_and_keeps_the_invariants_on_long_strings():
    rng, sampled = np.random.default_rng(0), symbols.FrozenKernel(samples=128)
    texts = rng.integers(5, size=(20, 4))
    np.testing.assert_allclose(sampled(texts), symbols.FrozenKernel()(texts), atol=0.02)
    texts = np.array([rng.permutation(5)[np.arange(20) * step % 4] for step in (1, 2) * 6])
    gram = sampled(texts)
    assert np.linalg.eigvalsh(gram).min() > -1e-12
    np.testing.assert_array_equal(sampled(17 - 3 * texts[::-1]), gram[::-1, ::-1])
    with pytest.raises(ValueError, match=r"at most 5 tokens, not 20.*samples"):
        symbols.FrozenKernel()(texts)


@pytest.mark.usefixtures("x64")
def test_logistic_regression_equals_a_primal_optimiser_and_has_exact_gradients():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(12, 8)), rng.choice([-1.0, 1], 12)
    weights, ridges = np.append(rng.random(11), 0), jnp.array([1, 1e-2, 1e-5])

    def scores(x, ridge):
        fit = symbols.logistic_regression(x @ x.T, y, ridge, weights)
        return x @ x.T @ fit.coefficients, fit.ok

    found, ok = jax.jit(jax.vmap(scores, (None, 0)))(x, ridges)
    assert ok.all()
    for ridge, ours in zip(np.asarray(ridges), found, strict=True):

        def gradient(w, ridge=ridge):
            return ridge * w - x.T @ (weights * y * special.expit(-y * (x @ w))) / weights.sum()

        primal = optimize.root(gradient, np.zeros(8), method="lm", tol=1e-15).x
        np.testing.assert_allclose(ours, x @ primal, atol=1e-6)
    check_grads(jax.jit(lambda *a: scores(*a)[0]), (x, 0.1), 1, eps=1e-6)
    gram, signs = np.pad(x @ x.T, (0, 1), constant_values=np.nan), np.append(y, 0)
    padded = symbols.logistic_regression(gram, signs, 1.0, np.append(weights, 0))
    np.testing.assert_allclose(padded.scores[:11], found[0, :11], atol=1e-12)
    assert not symbols.logistic_regression(np.float32(x[:, :2] @ x[:, :2].T), y, 1e-8).ok
    assert not symbols.logistic_regression(-x @ x.T, y, 1e-2, weights).ok


def test_the_token_model_is_the_published_layer(x64):
    model = symbols.init(KEY, vocabulary=5, length=3, width=8, heads=2, copy=True)
    model = model.replace(key_query=jnp.array([0.1, -0.2]), value_output=jnp.array([0.3, 0.5]))
    w = jax.device_get(model)

    def norm(z):
        return (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)

    z = w.embedding[[3, 1, 3]] + w.positions
    x = norm(z)
    for h in range(2):
        a = special.softmax(x @ w.query[h] @ (x @ w.key[h]).T / 8 / 2 + w.key_query[h] * x @ x.T, 1)
        z = z + a @ x @ w.value[h] @ w.output[h].T / 8 + w.value_output[h] * a @ x
    z = z + jax.nn.gelu(norm(z) @ w.hidden / 8**0.5) @ w.hidden_output / 4
    call = jax.jit(symbols.TokenModel.__call__)
    expected = w.embedding @ norm(z)[-1] / 8**0.5
    np.testing.assert_allclose(call(model, jnp.array([3, 1, 3])), expected, atol=1e-12)
    assert np.isnan([call(model, jnp.array([3, bad, 3])) for bad in (5, -1)]).all()
    icl.save("model", model)
    np.testing.assert_allclose(call(icl.load("model"), jnp.array([3, 1, 3])), expected, atol=1e-12)
    with pytest.raises(ValueError, match="lacks 'y'"):
        symbols.tokenize({"AB": 1}, {"AB": ["xy"]}, "x")


def test_a_token_model_can_be_traced_and_edited_as_a_transformer():
    model = symbols.init(KEY, vocabulary=5, length=3, width=8, heads=2)
    model = model.replace(key_query=jnp.array([100.0, 0]))
    (weights,) = icl.trace(model.transformer, model.prompt([3, 1, 4])).attention
    np.testing.assert_allclose(weights[0, 0, -1], [0, 0, 1, 0], atol=1e-6)  # the last token itself
    other = icl.trace(model.transformer, model.prompt([0, 1, 2]))["x"][0]
    out = icl.predict(
        model.transformer, model.prompt([3, 1, 4]), edit=lambda i, _: {} if i else {"x": other}
    )
    np.testing.assert_allclose(out.logits[0], model([0, 1, 2]), atol=1e-5)


def tokenized():
    return symbols.tokenize(symbols.equality(), {"ABA": ["xyx"], "ABB": ["xyy", "yxx"]}, "xy")


def test_a_positive_label_is_class_one():
    assert tokenized().classes.tolist() == [1, 0, 0]


def test_every_string_is_drawn_with_its_own_class():
    def rows(strings):
        return set(map(tuple, np.column_stack([strings.tokens, strings.classes])))

    assert rows(tokenized().sample(KEY, 100)) == rows(tokenized())


def test_the_token_models_loss_and_errors():
    model, strings = symbols.init(KEY, 2, 3, width=4, heads=1), tokenized()
    logs = special.log_softmax(jax.jit(jax.vmap(model.__call__))(strings.tokens), axis=1)
    right = logs[np.arange(3), strings.classes]
    loss, errors = jax.jit(lambda: (model.loss(strings), model.errors(strings)))()
    assert loss == pytest.approx(-right.mean(), rel=1e-5)
    assert errors.tolist() == (right < np.log(0.5)).tolist()
