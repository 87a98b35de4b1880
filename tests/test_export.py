import subprocess
import sys

import helpers
import jax
import numpy as np
import parts
import pytest
import safetensors.numpy
from helpers import CONSTRUCTIONS, close, standard
from scipy import special

import icljax as icl
from icljax.construct import binned, logistic
from icljax.kernels import RBF, Linear, Matern, Periodic, RationalQuadratic
from icljax.model import Block, Skip


def _besov():
    model = icl.pretrained("besov-d1", dtype=float)
    return model, helpers.prompt(dim=1).replace(x=np.linspace(0, 1, 12), query=[0.2, 0.5, 0.9])


# The export knows layers and not solvers, so one model serves for each set of layers.
_KINDS = ("gp-normalized", "gp-softmax", "gp-kernel", "gp-wide", "gp-mixture", "gp-causal")
_KINDS += ("momentum", "causal-autoregression", "causal-long-autoregression", "causal-td")
MODELS = {name: CONSTRUCTIONS[name] for name in _KINDS} | {
    "standard": lambda: standard(head=icl.heads.Gaussian(), fourier_features=3),
    "causal": lambda: standard(causal=True, gated=True, activation="silu", loop=True),
    "linear": lambda: standard(attention="linear", causal=True, head=icl.heads.Bins([-2, 0, 1, 3])),
    "normalized": lambda: standard(attention="normalized", head=icl.heads.Categorical(3)),
    "recurrent": lambda: standard(attention=["delta", "gated_linear"], hidden=0, norm=False),
    "trained": _besov,
    "gp-cg": lambda: icl.construct.gp(
        RationalQuadratic(0.8, 2.0) * Periodic([3.0, 2.0]) + Matern(0.5) + 1,
        0.5,
        2,
        10,
        solver="cg",
    ),
    "inducing": lambda: icl.construct.inducing_gp(Matern(1.5, [1, 2]), 0.5, np.eye(2), 16, depth=6),
    "evidence": lambda: icl.construct.gp_log_marginal_likelihood(RBF(), 0.5, 2, 16),
    "binned": lambda: binned(CONSTRUCTIONS["gp-momentum"](), np.linspace(-4, 4, 9)),
    "binned-network": lambda: binned(CONSTRUCTIONS["gp-momentum"](), np.linspace(-4, 4, 9), 12),
    "local": lambda: icl.construct.local_polynomial(
        2, 1, 6.1, 16, 3.0, tolerance=1e-2, attention="relu"
    ),
    "logistic": lambda: logistic(RBF(), 0.1, 2, 8, 3),
    "logistic-relu": lambda: logistic(Linear(), 0.1, 2, 8, relus=9),
}


def _spoiled(prompt):
    """With infinity beside the NaN in its padding, and two first queries that are not finite."""
    bad = np.ones((2, prompt.dim)) * [[np.nan], [-np.inf]]
    x = np.where((np.arange(len(prompt.x)) % 2 & ~prompt.mask)[:, None], np.inf, prompt.x)
    return prompt.replace(x=x, query=np.vstack([bad, prompt.query]))


def outputs(out):
    names = ("mean", "variance", "logits")
    return {name: getattr(out, name) for name in names if hasattr(out, name)}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(MODELS))
def test_the_pytorch_module_equals_predict(name, x64):
    import torch

    model, prompt = found if isinstance(found := MODELS[name](), tuple) else (found, None)
    if prompt is None:
        prompt = (
            helpers.classes(c) if (c := getattr(model.head, "classes", 0)) else helpers.prompt()
        )
    model = model if model._is_construction or name == "trained" else helpers.perturbed(model)
    prompt = _spoiled(helpers.padded(prompt))

    def total(x, y, query):
        out = outputs(icl.predict(helpers.unjudged(model), icl.Prompt(x, y, query, prompt.mask)))
        return sum(a[2:].sum() for name, a in out.items() if name != "logits"), out

    slopes, expected = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(
        *jax.tree.leaves(prompt)[:3]
    )
    *inputs, mask = (torch.tensor(np.asarray(a)) for a in jax.tree.leaves(prompt))
    module = icl.export.to_torch(model)
    out = module(*(a.requires_grad_() for a in inputs), mask)
    sum(a[2:].sum() for name, a in out.items() if name != "logits").backward()
    assert out["mean"].isnan().tolist() == [True, True] + [False] * (len(prompt.query) - 2)
    assert all(w.grad is None or w.grad.isfinite().all() for w in module.parameters())
    assert out.keys() == expected.keys()
    assert np.abs(slopes[0]).max() > 1e-5
    close(*jax.tree.map(lambda a: np.array(a[2:].tolist()), (out, expected)), 1e-7)
    close([np.zeros(a.shape) if a.grad is None else a.grad.numpy() for a in inputs], slopes, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"dim": 0, "symbols": 3},
        {"dim": 2, "tokens": "alternate", "attention": ["delta", "ridge"], "convolution": 2},
        {"dim": 2, "tokens": "alternate", "positions": "learned", "max_context": 5},
        {"dim": 2, "tokens": "shifted", "positions": "relative", "outputs": 2},
        {"dim": 2, "causal": True, "head": icl.heads.ScaledBins([-2, 0, 1, 3]), "outputs": 2},
        {
            "dim": 2,
            "causal": True,
            "positions": "rotary",
            "head": icl.heads.Gaussian(),
            "outputs": 3,
        },
    ],
)
def test_a_model_of_sequences_runs_in_pytorch(options, x64):
    import torch

    model = helpers.perturbed(icl.init(helpers.KEY, width=8, depth=2, heads=2, **options), 0.3)
    first, second = model.blocks
    earlier = first.replace(attention=first.attention[0].replace(keys="earlier"))
    model, rng = model.replace(blocks=[earlier, second]), np.random.default_rng(0)
    x, y = rng.normal(size=(9, model.dim)), rng.integers(3, size=(7, model.outputs))
    prompt = icl.Prompt(x[:7], y, x[7:], [0, 1, 1, 0, 1, 1, 0])
    found = icl.export.to_torch(model)(
        *(torch.tensor(np.asarray(a)) for a in jax.tree.leaves(prompt))
    )
    expected = outputs(icl.predict(model, prompt))
    close({name: a.detach().numpy() for name, a in found.items()}, expected, 1e-9)


@pytest.mark.slow
def test_a_query_that_overflows_spoils_no_other():
    import torch

    model, prompt = CONSTRUCTIONS["gp-wide"](), helpers.prompt()
    x, y, query = (torch.tensor(np.asarray(a)) for a in jax.tree.leaves(prompt))
    query[0] = 3e38
    found = icl.export.to_torch(model)(x, y, query)["mean"].detach().numpy()
    close(found[1:], icl.predict(model, prompt).mean[1:], 1e-3)


@pytest.mark.slow
def test_ridge_is_nan_in_pytorch_where_it_has_lost_its_digits():
    import torch

    r = icl.Registers(x=2, y=1, one=1, fit=1)
    layer = icl.model.RidgeAttention(r.x, r.x, r.y, r.fit, decay=0.9, penalty=[1e-6, 2e-6])
    model = icl.Transformer(r, icl.model.Embedding(2), Block(layer), r.fit, shared=True)
    x = np.array([[[1, 0], [1, 2]], [[2020, 2020], [2021, 2021]]], np.float32)
    arrays = x, x[..., 0], x[:, :1] + np.float32([0, 1])
    found = icl.export.to_torch(model)(*map(torch.tensor, arrays))["mean"].detach().numpy()
    expected = jax.vmap(icl.predict, (None, 0))(model, icl.Prompt(*arrays)).mean
    close(found[0], expected[0], 1e-5)
    assert np.isnan([found[1], expected[1]]).all()


@pytest.mark.slow
def test_a_float32_module_takes_batches_trains_and_pickles():
    import torch

    model, prior = icl.pretrained("fourier-d3"), icl.priors.Fourier()
    prompts = jax.vmap(lambda key: prior.sample(key, 20, 4).prompt)(
        jax.random.split(helpers.KEY, 3)
    )
    inputs, state = (
        [torch.tensor(np.asarray(a)) for a in jax.tree.leaves(prompts)],
        torch.get_rng_state(),
    )
    torch.save(icl.export.to_torch(model), "module")
    module = torch.load("module", weights_only=False)
    found = module(*inputs)["mean"]
    assert (found.dtype, (torch.get_rng_state() == state).all()) == (torch.float32, True)
    close(found.detach().numpy(), jax.vmap(icl.predict, (None, 0))(model, prompts).mean, 1e-5)
    found.sum().backward()
    assert all(weight.grad.any() for weight in module.parameters())
    with pytest.raises(ValueError, match=r"must have the shapes .*; got \(3, 20, 2\)"):
        module(inputs[0][..., :2], *inputs[1:])


@pytest.mark.slow
def test_what_pytorch_cannot_run_is_refused_by_name():
    def mine(q, k, v, mask):
        return mask @ v

    class Mine(Skip):
        pass

    stream = standard().registers.stream
    for model, name in (
        (standard(attention=mine), "attention function mine"),
        (standard().replace(blocks=Block(Mine(stream, stream))), "layer Mine"),
        (standard().replace(blocks=Block(parts.Latest(stream, stream))), "layer Latest"),
        (standard(head=parts.LaplaceHead()), "head LaplaceHead"),
        (standard(head=helpers.LATENT["bernoulli"]().head), "head LatentClasses"),
        (parts.nested(), "activation shrink"),
        (CONSTRUCTIONS["gp-cg"](), "kernel Cauchy"),
        (icl.construct.from_prior(icl.priors.Besov(1, 0.5, levels=2), 4), "kernel Covariance"),
    ):
        assert "W_U" in icl.export.dense(model)
        with pytest.raises(ValueError, match=f"The {name}.* cannot be carried over"):
            icl.export.to_torch(model)
    with pytest.raises(ValueError, match="a noise for each point cannot be carried over"):
        icl.export.to_torch(icl.construct.gp(RBF(), [0.1, 0.2], 2, 4))


def test_the_dense_arrays_run_in_numpy_as_their_names_say():
    model, prompt = helpers.perturbed(standard(activation="relu")), helpers.prompt()
    w = safetensors.numpy.load(safetensors.numpy.save(icl.export.dense(model)))

    def norm(z, name):
        z = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-5)
        return z * w[f"{name}.scale"] + w[f"{name}.bias"]

    x, is_query = (
        (np.vstack([prompt.x, prompt.query]) - w["x_shift"]) / w["x_scale"],
        np.arange(15) > 11,
    )
    y = np.pad((prompt.y - w["y_shift"]) / w["y_scale"], (0, 3))
    z = np.column_stack([x, y, np.ones(15), is_query]) @ w["W_E"]
    for block in ("blocks.0.", "blocks.1."):
        q, k, v = (
            norm(z, block + "attention_norm") @ w[f"{block}attention.0.W_{n}"] for n in "QKV"
        )
        heads = special.softmax(q @ k[:, :12].mT, axis=2) @ v[:, :12]
        z = z + (heads @ w[block + "attention.0.W_O"]).sum(axis=0)
        hidden = norm(z, block + "feed_forward_norm") @ w[block + "feed_forward.W_in"]
        z = (
            z
            + np.maximum(hidden + w[block + "feed_forward.b_in"], 0)
            @ w[block + "feed_forward.W_out"]
        )
    mean = w["y_shift"] + w["y_scale"] * (norm(z, "norm") @ w["W_U"])[12:, 0]
    close(mean, icl.predict(model, prompt).mean, 1e-5)


def _with_own_layers():
    """Skips around a layer of one's own, and units that share a bias."""
    r = icl.Registers(x=2, y=1, fit=1)
    skips = [Skip(r.x[0], r.fit), parts.Latest(r.y, r.fit), Skip(r.x[1], 2.0 * r.fit)]
    units = icl.model.FeedForward(r.x, r.fit.repeat(2), bias=np.float32(0.5))
    blocks = Block(skips=skips, feed_forward=units)
    return icl.Transformer(r, icl.model.Embedding(2), blocks, r.fit, shared=True)


def _made_up(**options):
    return lambda: helpers.made_up(2, 8, 2, 2, **options)


LOADED = {
    "standard": _made_up(head=icl.heads.Gaussian(), fourier_features=3, gated=True),
    "loop": _made_up(attention="kernel", loop=True, positions="learned", max_context=12),
    "sequence": _made_up(attention=["ridge", "softmax"], positions="relative", outputs=2),
    "gp": lambda: icl.construct.gp(RBF(), 0.5, 2, 4, 16),
    "online": CONSTRUCTIONS["causal-online-ridge"],
    "own": _with_own_layers,
}


@pytest.mark.parametrize("name", LOADED)
def test_any_values_of_the_dense_arrays_load_back(name):
    like, rng = LOADED[name](), np.random.default_rng(0)
    arrays = icl.export.dense(like)
    for key, array in arrays.items():
        array += ("most_" not in key) * rng.uniform(size=array.shape)
    arrays["W_E"][-1] = 0
    model = icl.export.from_dense(arrays, like)
    again = icl.export.dense(model)
    arrays["W_E"] = arrays["W_E"][: len(again["W_E"])]  # a construction's loses its row for |x|²
    assert list(again) == list(arrays)
    close(again, arrays, 1e-6)
    if name in ("standard", "sequence"):
        assert jax.tree.structure(model) == jax.tree.structure(like)


@pytest.mark.parametrize("name", ["standard", pytest.param("gp", marks=pytest.mark.slow), "own"])
def test_loaded_arrays_predict_as_their_model_did(name):
    model, prompt = LOADED[name](), helpers.prompt()
    np.savez("arrays", **icl.export.dense(model))
    with np.load("arrays.npz") as arrays:
        loaded = icl.export.from_dense(arrays, like=helpers.perturbed(model))
    close(*(icl.predict(each, prompt).mean for each in (loaded, model)), 1e-5)


def test_training_will_not_replace_the_scales_of_loaded_weights():
    fresh = LOADED["standard"]()
    fresh = fresh.replace(embedding=fresh.embedding.replace(calibrated=np.float32(0)))
    arrays = icl.export.dense(fresh)
    assert icl.export.from_dense(arrays, fresh).embedding.calibrated == 0
    arrays["W_U"] += 1
    assert icl.export.from_dense(arrays, fresh).embedding.calibrated == 1


def test_arrays_that_do_not_fit_are_named():
    def refused(like, cause, without=None, **changes):
        arrays = {k: a for k, a in icl.export.dense(like).items() if k != without} | changes
        with pytest.raises(ValueError, match=cause):
            icl.export.from_dense(arrays, like)

    own, most = _with_own_layers(), "blocks.0.attention.0.most_rate"
    refused(own, r"Missing: W_U\. Not in like: W_u\.", without="W_U", W_u=np.ones((4, 1)))
    refused(own, r"W_U has shape \(1, 4\), but in like it has shape \(4, 1\)", W_U=np.ones((1, 4)))
    refused(own, "W_U must be a rectangular array of real numbers", W_U="weights")
    refused(own, "W_E has changed", W_E=np.ones((6, 4)))
    refused(LOADED["sequence"](), f"{most} is part of the model's structure", **{most: 3.0})
    with pytest.raises(ValueError, match="arrays must be a dict"):
        icl.export.from_dense(own, own)


def test_jax_export_serves_a_model_without_icljax():
    model, prompt = CONSTRUCTIONS["gp-wide"](), _spoiled(helpers.padded(helpers.prompt()))

    def serve(*arrays):
        out = icl.predict(model, icl.Prompt(*arrays))
        return out.mean, out.ok

    with open("served", "wb") as file:
        file.write(jax.export.export(jax.jit(serve))(*jax.tree.leaves(prompt)).serialize())
    np.savez("prompt", *jax.tree.leaves(prompt))
    script = """if True:
        import jax, numpy
        served = jax.export.deserialize(bytearray(open("served", "rb").read()))
        numpy.save("result", served.call(*numpy.load("prompt.npz").values()))
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.load("result.npy")[1].tolist() == [False, False, True, True, True]
    close(np.load("result.npy")[0, 2:], icl.predict(model, helpers.prompt()).mean, 1e-4)


def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "icljax.export._torch", raising=False)
    with pytest.raises(ImportError, match=r"pip install '.\[torch\]'"):
        icl.export.to_torch(standard())
