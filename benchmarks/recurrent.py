"""Delta and ridge attention beside chunked PyTorch versions, and PyTorch's causal softmax."""

import functools
import os
from collections.abc import Callable

import _measure
import _recurrent_peers as peers
import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from scipy.special import expit

import icljax as icl

HEADS, TOKENS, COLUMNS = (2, 128, 16) if os.environ.get("ICLJAX_SMALL") else (32, 2048, 64)
PENALTY, STEPS = 0.25, 30
LAYERS = {
    "delta": icl.attention.delta,
    "ridge": functools.partial(icl.attention.ridge, penalty=PENALTY),
}


def inputs() -> tuple[list[np.ndarray], np.ndarray]:
    """q, k, v, the rate and the decay; and a gradient for the result."""
    rng = np.random.default_rng(0)
    q, k, v, pull = rng.normal(size=(4, HEADS, TOKENS, COLUMNS))
    q, k = (a / np.linalg.norm(a, axis=2, keepdims=True) for a in (q, k))
    rate, decay = (expit(shift + rng.normal(size=(HEADS, TOKENS))) for shift in (0, 4))
    return [a.astype("float32") for a in (q, k, v, rate, decay)], pull.astype("float32")


def ours(layer: Callable, arrays: tuple, devices: list) -> tuple[Callable, Callable]:
    """The forward pass, and both passes, with the heads shared among the devices."""
    given, pull = jax.device_put(arrays, NamedSharding(Mesh(devices, "h"), PartitionSpec("h")))
    heads = jax.vmap(lambda q, k, v, rate, decay: layer(q, k, v, rate=rate, decay=decay))

    @jax.jit
    def both(given: list, pull: jax.Array) -> tuple:
        out, back = jax.vjp(heads, *given)
        return out, *back(pull)

    return functools.partial(jax.jit(heads), *given), functools.partial(both, given, pull)


def theirs(layer: Callable, arrays: tuple) -> tuple[Callable, Callable]:
    device = _measure.torch_device()
    given = [torch.tensor(a, device=device, requires_grad=True) for a in arrays[0]]
    pull = torch.tensor(arrays[1], device=device)

    def both() -> tuple:
        out = layer(*given)
        return out, *torch.autograd.grad(out, given, pull, allow_unused=True)

    return torch.no_grad()(lambda: layer(*given)), both


def versions(name: str) -> dict[str, Callable]:
    torch._dynamo.config.recompile_limit = 64
    modes = {"eager": lambda f: f, "compiled": functools.partial(torch.compile, dynamic=False)}
    forms: dict[str, Callable] = {
        "delta": {
            "32": functools.partial(peers.delta, 32, False),
            "64": functools.partial(peers.delta, 64, False),
            "32, inverted together": functools.partial(peers.delta, 32, True),
        },
        "ridge": {str(n): functools.partial(peers.ridge, n, PENALTY, STEPS) for n in (32, 64)},
    }[name]
    return {f"{mode}, chunks of {n}": forms[n](modes[mode]) for mode in modes for n in forms}


def softmax(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q[None], k[None], v[None], is_causal=True)[0]


def error(found: tuple, exact: tuple) -> float:
    """The largest relative error in the first head's result and gradients."""
    heads = (a[0].detach().cpu() if isinstance(a, torch.Tensor) else a[0] for a in found)
    pairs = zip(map(np.asarray, heads), (np.asarray(a)[0] for a in exact), strict=True)
    return max(float(abs(a - b).max() / abs(b).max()) for a, b in pairs)


def measure(name: str) -> dict:
    arrays, layer = inputs(), LAYERS[name]
    runs = {"icljax, one device": ours(layer, arrays, jax.devices()[:1])}
    if jax.default_backend() == "cpu":
        runs["icljax, a device for each core"] = ours(layer, arrays, jax.devices())
    runs |= {f"PyTorch, {form}": theirs(run, arrays) for form, run in versions(name).items()}
    runs["softmax"] = theirs(softmax, arrays)
    rounds = 9 if name == "delta" else 3
    forward, both = (_measure.race({n: run[i] for n, run in runs.items()}, rounds) for i in (0, 1))
    with jax.enable_x64(True):
        first = jax.tree.map(lambda a: a[:1].astype(float), arrays)
        exact = ours(functools.partial(layer, fast=False), first, jax.devices("cpu")[:1])[1]()
    errors = {n: error(run[1](), exact) for n, run in runs.items() if n != "softmax"}
    assert max(errors.values()) < 1e-2, errors
    return {"forward": forward, "both": both, "errors": errors}


if __name__ == "__main__":
    icl.use_all_cores()
    results = {}
    for name in LAYERS:  # reported as they come, in case time runs out
        results[name] = measure(name)
        _measure.report("recurrent", results)
