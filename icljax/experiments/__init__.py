"""The experiments behind `icljax reproduce`. Each is one file here, and none is public.

An experiment's module has a docstring whose first line describes it, `PRESETS`, a function
`run(key, config, out)` that returns tables of rows, and `draw(tables, figure)`.
"""

__all__: list[str] = []
