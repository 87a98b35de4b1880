"""One gradient of a constructed GP's log loss, in its step sizes and lengthscales.

The peers run the same normalised Richardson iteration in PyTorch, and must give the same
gradient. The exact GP is timed too, for its gradient in the lengthscales.
"""

from collections.abc import Callable
from typing import Any

import _measure
import jax
import jax.numpy as jnp
import numpy as np
import torch

import icljax as icl

TASKS, N, DIM, DEPTH, NOISE = 128, 128, 8, 32, 0.2


def constructed(solver: str) -> Callable:
    def predict(params: dict, prompt: icl.Prompt) -> icl.Gaussian:
        kernel = icl.kernels.RBF(params["lengthscale"])
        model = icl.construct.gp(
            kernel, NOISE, DIM, DEPTH, N, solver=solver, step_size=params["step_size"]
        )
        return icl.predict(model, prompt)

    return predict


def exact(params: dict, prompt: icl.Prompt) -> icl.Gaussian:
    return icl.reference.gp(icl.kernels.RBF(params["lengthscale"]), NOISE, prompt)


def ours(predict: Callable, params: dict, tasks: icl.Task) -> Callable:
    def loss(params: dict, task: icl.Task) -> jax.Array:
        return -predict(params, task.prompt).log_prob(task.target).mean()

    gradient = jax.jit(lambda params, tasks: icl.train.value_and_grad(loss, params, tasks)[1])
    return lambda: gradient(params, tasks)


def peer(params: dict, tasks: icl.Task, recompute: bool) -> Callable:
    def tensor(array: Any) -> torch.Tensor:
        return torch.tensor(np.asarray(array), device=_measure.torch_device())

    x = tensor(jnp.concatenate([tasks.prompt.x, tasks.prompt.query], axis=1))
    y, target = tensor(jnp.pad(tasks.prompt.y, ((0, 0), (0, 1)))), tensor(tasks.target[:, 0])
    weights = {name: tensor(value).requires_grad_() for name, value in params.items()}

    def scores() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        z = x / weights["lengthscale"]
        half = z.square().sum(-1) / 2
        gram = torch.exp(z @ z.mT - half[:, :, None] - half[:, None])
        keys = gram[:, :, :N].contiguous()
        return keys, keys.sum(-1, keepdim=True) + NOISE**2, gram[:, :, N]

    def gradient() -> dict:
        keys, total, k = scores()
        t = torch.stack([y, k], dim=-1)
        u = torch.zeros_like(t)
        for step_size in weights["step_size"]:
            if recompute:
                keys, total, _ = scores()
            u = u + step_size * (keys @ (t - u)[:, :N] - NOISE**2 * u) / total
        mean, variance = u[:, N, 0], (1 + NOISE**2 - u[:, N, 1]).clamp(min=NOISE**2)
        loss = ((target - mean) ** 2 / variance + variance.log()).mean() / 2
        return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))

    return gradient


def main() -> None:
    icl.use_all_cores()
    kernel = icl.kernels.RBF(jnp.full(DIM, 0.8))
    prior = icl.priors.GP(kernel, NOISE, DIM)
    tasks = jax.vmap(lambda key: prior.sample(key, N))(jax.random.split(jax.random.key(0), TASKS))
    params = {"lengthscale": kernel.lengthscale, "step_size": jnp.ones(DEPTH - 1)}
    schedule = icl.construct.gp(kernel, NOISE, DIM, DEPTH, N).tied["step_size"]
    contestants = {
        "richardson": ours(constructed("richardson"), params, tasks),
        "chebyshev": ours(constructed("chebyshev"), params | {"step_size": schedule}, tasks),
        "cholesky": ours(exact, params, tasks),
        "torch_scores_once": peer(params, tasks, recompute=False),
        "torch_scores_in_each_layer": peer(params, tasks, recompute=True),
    }
    times = _measure.race(contestants)
    peers, found = [name for name in times if name.startswith("torch")], contestants["richardson"]()
    for name in peers:
        for weight, value in contestants[name]().items():
            np.testing.assert_allclose(found[weight], value.cpu(), rtol=2e-3, atol=1e-6)
    speedup = {
        solver: {name: round(times[name]["ms"] / times[solver]["ms"], 1) for name in peers}
        for solver in ("richardson", "chebyshev")
    }
    _measure.report("gp_gradient", {"times": times, "speedup": speedup})


if __name__ == "__main__":
    main()
