"""The experiments behind `icljax reproduce`, one file for each claim. None is public.

An experiment's module holds:

- a docstring, whose first line describes it;
- `PRESETS`, a `Settings` for each of "smoke", "cpu" and "paper";
- `run(key, config, report)`, which adds rows to the tables of a `Report`;
- `draw(tables, figure)`, which plots those tables.
"""

from icljax.experiments._run import NAMES, PRESETS, SEED, module, reproduce

__all__: list[str] = []
