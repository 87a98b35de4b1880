"""The experiments behind `icljax reproduce`, one file for each claim. None is public.

An experiment's module has a docstring whose first line describes it, `PRESETS`, a function
`run(key, config, out)` that returns tables of rows, and `draw(tables, figure)`.
"""

from icljax.experiments._run import NAMES, PRESETS, SEED, module, reproduce

__all__: list[str] = []
