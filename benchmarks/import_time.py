"""What `import icljax` adds to `import jax`, as the median of fresh processes."""

import compileall
import statistics
import subprocess
import sys

import _measure

import icljax

SCRIPT = """
from time import perf_counter as now
start = now()
import jax
middle = now()
import icljax
print(middle - start, now() - middle)
"""


def main() -> None:
    compileall.compile_dir(icljax.__path__[0], quiet=1)  # as pip does for a wheel
    runs = [subprocess.check_output([sys.executable, "-c", SCRIPT]).split() for _ in range(9)]
    medians = (round(statistics.median(map(float, times)), 3) for times in zip(*runs, strict=True))
    _measure.report("import_time", dict(zip(("jax", "icljax"), medians, strict=True)))


if __name__ == "__main__":
    main()
