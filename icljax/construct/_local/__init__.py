"""Local polynomial regression as weights. Importing a solver registers its name."""

from icljax.construct._local import _descent, _whitening
