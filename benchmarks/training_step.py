"""One AdamW step of a standard transformer, against the same model in PyTorch.

Both draw their tasks inside the step. The peer uses fused attention and fused AdamW. In its
"usual" form, as in published code, every token passes through every layer under a mask. Its
"trimmed" form has icljax's savings too: no keys for the queries, and no context in the last layer.
"""

import json
import sys
from collections.abc import Callable

import _measure
import jax
import jax.numpy as jnp
import optax

import icljax as icl

WIDTH, HEADS, DEPTH, HIDDEN, BINS = 128, 4, 6, 256, 256
TASKS, CONTEXT, QUERIES, DIM, LIMIT = 32, 100, 28, 8, 12.0


def ours(context: int = CONTEXT, depth: int = DEPTH, loop: bool = False) -> Callable:
    key, head = jax.random.key(0), icl.heads.Bins(jnp.linspace(-LIMIT, LIMIT, BINS + 1))
    model = icl.init(key, DIM, WIDTH, depth, HEADS, head=head, hidden=HIDDEN, loop=loop)
    prior = icl.priors.Linear(DIM, noise=0.1)
    recipe = icl.train.Recipe(
        prior, optax.adamw(1e-4), batch_size=TASKS, context=context, queries=QUERIES
    )
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P())
    state = jax.device_put(icl.train.start(key, model, recipe), everywhere)
    step = jax.jit(
        lambda s: icl.train.step(jax.random.fold_in(key, s.step), s, recipe), donate_argnums=0
    )

    def run() -> icl.train.Info:
        nonlocal state
        state, info = step(state)
        return info

    return run


def peer(compiled: bool, trimmed: bool) -> Callable:
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm, self.q = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
            self.kv = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
            self.out = nn.Linear(WIDTH, WIDTH, bias=False)
            self.mlp = nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, HIDDEN),
                nn.GELU(),
                nn.Linear(HIDDEN, WIDTH, bias=False),
            )

        def forward(self, z: torch.Tensor, first: int) -> torch.Tensor:
            seen = self.norm(z)
            keys = seen[:, :CONTEXT] if trimmed else seen
            parts = (self.q(seen[:, first:]), *self.kv(keys).chunk(2, dim=-1))
            heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
            mixed = nn.functional.scaled_dot_product_attention(*heads, attn_mask=mask)
            z = z[:, first:] + self.out(mixed.transpose(1, 2).flatten(2))
            return z + self.mlp(z)

    device = _measure.torch_device()
    if device == "cuda":  # icljax multiplies in full float32 too
        torch.set_float32_matmul_precision("highest")
    embed, blocks = nn.Linear(DIM + 2, WIDTH), nn.ModuleList(Block() for _ in range(DEPTH))
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BINS, bias=False))
    parameters = nn.ModuleList([embed, blocks, head]).to(device).parameters()
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    edges = torch.linspace(-LIMIT, LIMIT, BINS + 1, device=device)[1:-1]
    is_query = (torch.arange(CONTEXT + QUERIES, device=device) >= CONTEXT).float()[:, None]
    mask = None if trimmed else (is_query == 0).T.expand(CONTEXT + QUERIES, -1)

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        z = embed(torch.cat([x, y * (1 - is_query), is_query.expand_as(y)], dim=-1))
        for index, block in enumerate(blocks):
            z = block(z, CONTEXT if trimmed and index == DEPTH - 1 else 0)
        labels = torch.bucketize(y[:, CONTEXT:].flatten(), edges)
        return nn.functional.cross_entropy(head(z[:, -QUERIES:]).flatten(0, 1), labels)

    objective = torch.compile(loss) if compiled else loss

    def run() -> None:
        x = torch.randn(TASKS, CONTEXT + QUERIES, DIM, device=device)
        y = x @ torch.randn(TASKS, DIM, 1, device=device)
        optimizer.zero_grad()
        objective(x, y + 0.1 * torch.randn_like(y)).backward()
        optimizer.step()

    return run


def step_flops() -> float:
    """In the matrix products of one step: each is done once forwards and twice backwards."""
    rows = (DEPTH - 1) * (CONTEXT + QUERIES) + QUERIES
    per_row = 2 * WIDTH * (WIDTH + CONTEXT + HIDDEN)
    products = rows * per_row + DEPTH * CONTEXT * 2 * WIDTH**2 + QUERIES * WIDTH * BINS
    return 6.0 * TASKS * products


def main() -> None:
    import torch

    side = 2048 if jax.default_backend() == "cpu" else 8192
    a, b = jnp.ones((side, side)), torch.ones(side, side, device=_measure.torch_device())
    square = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    peers = {
        f"torch_{mode}_{form}": peer(mode == "compile", form == "trimmed")
        for form in ("usual", "trimmed")
        for mode in ("eager", "compile")
    }
    times = _measure.race({"icljax": ours()} | peers, rounds=15)
    products = _measure.race({"jax": lambda: square(a), "torch": lambda: b @ b}, rounds=3)
    peak = 2 * side**3 / min(product["ms"] for product in products.values())
    sizes = {
        "base": (CONTEXT, DEPTH, 0),
        "ten_times_the_context": (10 * CONTEXT, DEPTH, 0),
        "ten_times_the_depth": (CONTEXT, 10 * DEPTH, 0),
        "ten_times_the_depth_as_a_loop": (CONTEXT, 10 * DEPTH, 1),
    }
    result = {
        "times": times,
        "speedup": {name: round(times[name]["ms"] / times["icljax"]["ms"], 2) for name in peers},
        "peak_gflops": round(peak / 1e6),
        "fraction_of_peak": round(step_flops() / times["icljax"]["ms"] / peak, 2),
        "scaling": {name: _measure.in_fresh_process(__file__, *s) for name, s in sizes.items()},
    }
    _measure.report("training_step", result)


if __name__ == "__main__":
    icl.use_all_cores()
    if len(sys.argv) > 1:
        context, depth, loop = map(int, sys.argv[1:])
        timing = _measure.race({"": ours(context, depth, bool(loop))}, rounds=2)[""]
        print(json.dumps(timing | {"peak_mb": _measure.peak_megabytes()}))
    else:
        main()
