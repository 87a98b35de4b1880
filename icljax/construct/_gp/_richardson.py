"""Richardson iteration on the fitted values, after Kang, Lee and Cheng (arXiv 2605.26713).

For t = y and t = k, every token updates

    uⱼ ← uⱼ + η·(Σᵢ κᵢⱼ·(tᵢ − uᵢ) − σ²·uⱼ) / Dⱼ,

and the query's u tends to kᵀA⁻¹t.
"""

from icljax.construct._gp._problem import KernelAttention
from icljax.model import Block, Loop, Map, PerLayer, Registers, Skip, Tied, concat

OVERHEAD = 1  # layers that take no step


def build(
    attention: KernelAttention, steps: int, momentum: bool = False
) -> tuple[Registers, tuple, Map]:
    r = attention.registers("k", "u_y", "u_k", *(("v_y", "v_k") if momentum else ()))
    t, u = concat(r.y, r.k), concat(r.u_y, r.u_k)
    eta, noise_variance = PerLayer("step_size"), Tied("noise_variance")

    moves, skips = u, []
    if momentum:
        v = concat(r.v_y, r.v_k)
        moves, skips = u + v, [Skip(v, -v), Skip(PerLayer("momentum") * v, u + v)]

    write_k = Block(attention.summed(r, r.one, None, r.k, keys="query"))
    step = Block(attention.preconditioned(r, t - u, -(noise_variance * u), eta * moves), skips)
    readout = concat(r.u_y, attention.prior_variance(r) + noise_variance * r.one - r.u_k)
    return r, (write_k, Loop(step, steps)), readout
