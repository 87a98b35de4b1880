"""The paper's iteration on the fitted values, with momentum. For t = y and t = k,

    vⱼ ← β·vⱼ + η·(Σᵢ κᵢⱼ·(tᵢ − uᵢ) − σ²·uⱼ) / Dⱼ,    uⱼ ← uⱼ + vⱼ.

Its error is first order, but it spends no layers on the read-out, which counts when there are few.
"""

from icljax.construct._gp import _richardson
from icljax.construct._gp._problem import KernelAttention
from icljax.model import Map, Registers

OVERHEAD = _richardson.OVERHEAD


def build(attention: KernelAttention, steps: int) -> tuple[Registers, tuple, Map]:
    return _richardson.build(attention, steps, momentum=True)
