"""A GP's posterior as weights. Importing a solver registers its name."""

from icljax.construct._gp import _chebyshev, _newton_schulz, _richardson
