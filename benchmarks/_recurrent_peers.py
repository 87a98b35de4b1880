"""Chunked delta and ridge attention in PyTorch, as their papers describe them.

Arrays have shape (heads, tokens, ...). `prepare` is applied to each function that should be
compiled: compiling the whole loop over chunks would unroll it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _chunks(size: int, *arrays: Tensor) -> list[Tensor]:
    return [a.unflatten(1, (-1, size)) for a in arrays]


def _fading(decay: Tensor) -> tuple[Tensor, Tensor]:
    logs = decay.log().cumsum(-1)
    later = torch.ones(2 * logs.shape[-1:], dtype=torch.bool, device=logs.device).triu(1)
    between = (logs[..., None] - logs[..., None, :]).masked_fill(later, -torch.inf)
    return between.exp(), logs.exp()[..., None]


def _within(q: Tensor, k: Tensor, v: Tensor, rate: Tensor, decay: Tensor) -> tuple[Tensor, ...]:
    """What the delta rule can work out in each chunk without the state."""
    between, of_state = _fading(decay)
    weighted = rate[..., None] * k
    eye = torch.eye(q.shape[-2], dtype=q.dtype, device=q.device)
    below = (weighted @ k.mT * between).tril(-1)
    inverse = torch.linalg.solve_triangular(below, eye, upper=False, unitriangular=True)
    u, w = inverse @ (rate[..., None] * v), inverse @ (of_state * weighted)
    last = between[..., -1, :, None] * k
    return u, w, of_state * q, q @ k.mT * between, last, of_state[..., -1:, :]


def _across(state: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
    u, w, q, scores, k, kept = parts
    errors = torch.baddbmm(u, w, state, alpha=-1)
    return torch.baddbmm(kept * state, k.mT, errors), torch.baddbmm(q @ state, scores, errors)


def _whole_chunk(state: Tensor, *given: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, rate, decay = given
    between, of_state = _fading(decay)
    below = (rate[..., None] * between * (k @ k.mT)).tril(-1)
    errors = rate[..., None] * (v - of_state * (k @ state))
    errors = torch.linalg.solve_triangular(below, errors, upper=False, unitriangular=True)
    out = torch.baddbmm(of_state * (q @ state), q @ k.mT * between, errors)
    return torch.baddbmm(of_state[:, -1:] * state, k.mT, between[:, -1, :, None] * errors), out


def delta(size: int, together: bool, prepare: Callable) -> Callable[..., Tensor]:
    """With `together`, the chunks' triangles are all inverted before the loop, as on a GPU."""
    within, step = prepare(_within), prepare(_across if together else _whole_chunk)

    def run(*given: Tensor) -> Tensor:
        parts, outs = _chunks(size, *given), []
        state = given[0].new_zeros(len(given[0]), given[1].shape[2], given[2].shape[2])
        for each in zip(
            *(a.unbind(1) for a in (within(*parts) if together else parts)), strict=True
        ):
            state, out = step(state, *each)
            outs.append(out)
        return torch.cat(outs, 1)

    return run


def _collected(
    x: Tensor, between: Tensor, of_state: Tensor, states: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    return of_state * (x @ states) + (x @ k.mT * between) @ v


def _step(x: Tensor, residual: Tensor, direction: Tensor, penalty: float, *sums: Tensor) -> tuple:
    pushed = _collected(direction, *sums) + penalty * direction
    size = residual.square().sum(-1, keepdim=True)
    length = size / ((direction * pushed).sum(-1, keepdim=True) + 1e-30)
    residual = residual - length * pushed
    turn = residual.square().sum(-1, keepdim=True) / (size + 1e-30)
    return x + length * direction, residual, residual + turn * direction


def ridge(size: int, penalty: float, steps: int, prepare: Callable) -> Callable[..., Tensor]:
    """A fixed number of steps of conjugate gradients. The backward pass is one more such solve."""
    fading, collected, step = map(prepare, (_fading, _collected, _step))

    def solve(sides: Tensor, sums: tuple) -> Tensor:
        found = []
        for chunk in zip(sides.unbind(1), *(a.unbind(1) for a in sums), strict=True):
            side, *parts = (a.detach().contiguous() for a in chunk)  # a chunk stays in the cache
            at = torch.zeros_like(side), side, side.clone()
            for _ in range(steps):
                at = step(*at, penalty, *parts)
            found.append(at[0])
        return torch.stack(found, 1)

    class Correction(torch.autograd.Function):
        """0, with the derivative of the solution for a residual that is about 0."""

        @staticmethod
        def forward(context: Any, residual: Tensor, sums: tuple) -> Tensor:
            context.sums = sums
            return torch.zeros_like(residual)

        @staticmethod
        def backward(context: Any, change: Tensor) -> tuple:
            return solve(change, context.sums), None

    def run(*given: Tensor) -> Tensor:
        q, k, v, rate, decay = _chunks(size, *given)
        between, of_state = fading(decay)
        both = rate[..., None] * torch.cat([k, v], -1)
        added, states = k.mT @ (between[..., -1, :, None] * both), []
        state = torch.zeros_like(added[:, 0])
        for kept, more in zip(of_state[:, :, -1:].unbind(1), added.unbind(1), strict=True):
            states.append(state)
            state = torch.addcmul(more, kept, state)
        widths = k.shape[-1], v.shape[-1]
        parts = zip(torch.stack(states, 1).split(widths, -1), both.split(widths, -1), strict=True)
        keys, values = ((between, of_state, before, k, rows) for before, rows in parts)
        x = solve(q, keys)
        if torch.is_grad_enabled():
            x = x + Correction.apply(q - collected(x, *keys) - penalty * x, keys)
        return collected(x, *values).flatten(1, 2)

    return run
