"""Chebyshev iteration on the dual variables a ≈ A⁻¹t, with a second-order read-out.

For t = y and t = k, every token updates

    vⱼ ← β·vⱼ + η·(tⱼ − σ²·aⱼ − Σᵢ κᵢⱼ·aᵢ) / Dⱼ,    aⱼ ← aⱼ + vⱼ.

One layer then writes the residuals r = t − A·a, and one reads out

    mean = k·a_y + a_k·r_y,    variance = κ(x₀, x₀) + σ² − k·a_k − a_k·r_k.

The errors are r_kᵀA⁻¹r_y and r_kᵀA⁻¹r_k: second order, and for the variance never negative.
"""

from icljax.construct._gp._problem import KernelAttention
from icljax.model import Attention, Block, Loop, Map, PerLayer, Registers, Skip, Tied, concat

OVERHEAD = 3  # layers that take no step


def build(attention: KernelAttention, steps: int) -> tuple[Registers, tuple, Map]:
    r = attention.registers("k", "a_y", "a_k", "v_y", "v_k", "r_y", "r_k", "mean", "variance")
    t, a, v = concat(r.y, r.k), concat(r.a_y, r.a_k), concat(r.v_y, r.v_k)
    eta, beta, noise_variance = PerLayer("step_size"), PerLayer("momentum"), Tied("noise_variance")
    moments = concat(r.mean, r.variance)

    write_k = Block(attention.summed(r, r.one, None, r.k, keys="query"))
    step = Block(
        attention.preconditioned(r, -a, t - noise_variance * a, eta * (a + v)),
        skips=[Skip(v, -v), Skip(beta * v, a + v)],
    )
    residuals = Block(attention.summed(r, -a, t - noise_variance * a, concat(r.r_y, r.r_k)))
    read_out = Block(
        attention=[
            Attention(query=r.one, key=r.k, value=concat(r.a_y, -r.a_k), output=moments),
            Attention(query=r.one, key=r.a_k, value=concat(r.r_y, -r.r_k), output=moments),
        ],
        skips=Skip(attention.prior_variance(r) + noise_variance * r.one, r.variance),
    )
    return r, (write_k, Loop(step, steps), residuals, read_out), moments
