"""The two halves of Muon, which give the state and the updates of `optax.contrib.muon`.

Optax runs the Newton–Schulz iteration on every device for every matrix. Its halves are taken
apart here so that each device iterates on only its own share of the matrices.
"""

import collections
import itertools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from icljax._core import hardware, spread

if TYPE_CHECKING:
    import optax

_BETA = 0.95


def momentum() -> "optax.GradientTransformation":
    """Nesterov's momentum, with its bias corrected."""
    import optax

    def update(gradient: optax.Updates, state: optax.OptState, params: object = None) -> tuple:
        mu = optax.tree.update_moment(gradient, state.mu, _BETA, 1)
        count = optax.safe_increment(state.count)
        old = _BETA / (1 - _BETA ** optax.safe_increment(count))
        new = (1 - _BETA) / (1 - _BETA**count)
        ahead = jax.tree.map(
            lambda m, g: old.astype(m.dtype) * m + new.astype(g.dtype) * g, mu, gradient
        )
        return ahead, state._replace(count=count, mu=mu)

    return optax.GradientTransformation(optax.contrib.scale_by_muon().init, update)


def orthogonalised(updates: "optax.Updates", params: object = None) -> "optax.Updates":
    """Orthogonalises each leaf, a matrix or a stack of them. Matrices of one shape go together."""
    leaves, structure = jax.tree.flatten(updates)
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        groups[leaf.shape[-2:], leaf.dtype].append(index)
    for (shape, _), members in groups.items():
        stacks = [leaves[index].reshape(-1, *shape) for index in members]
        parts = _split(_shared_out(jnp.concatenate(stacks)), [len(a) for a in stacks])
        for index, part in zip(members, parts, strict=True):
            leaves[index] = part.reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def _split(stack: Array, sizes: list[int]) -> list[Array]:
    """`lax.split`, but with the starts hidden from XLA, which would compile a kernel for each."""
    starts = jax.lax.optimization_barrier([0, *itertools.accumulate(sizes[:-1])])
    return [
        jax.lax.dynamic_slice_in_dim(stack, start, size, allow_negative_indices=False)
        for start, size in zip(starts, sizes, strict=True)
    ]


def _shared_out(stack: Array) -> Array:
    """Gives each device whole matrices, so that none has to communicate during the iteration."""
    devices, shard = hardware.setting().devices, hardware.setting().shard
    if len(devices) < 2:
        return _newton_schulz(stack)
    mesh, dealt = spread.mesh(devices), PartitionSpec(spread.AXIS)
    at_rest = NamedSharding(mesh, PartitionSpec(None, *spread.specs(stack[0], devices, shard)))
    padded = jnp.pad(stack, ((0, -len(stack) % len(devices)), (0, 0), (0, 0)))
    padded = jax.lax.with_sharding_constraint(padded, at_rest)
    done = jax.shard_map(_newton_schulz, mesh=mesh, in_specs=dealt, out_specs=dealt)(padded)
    return jax.lax.with_sharding_constraint(done, at_rest)[: len(stack)]


def _newton_schulz(stack: Array) -> Array:
    """Optax's Muon with its momentum turned off, and its scaling of wide matrices."""
    from optax.contrib import MuonDimensionNumbers, scale_by_muon

    axes, (rows, columns) = MuonDimensionNumbers(1, 2), stack.shape[1:]
    muon = scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=axes)
    return math.sqrt(max(1, columns / rows)) * muon.update(stack, muon.init(stack))[0]
