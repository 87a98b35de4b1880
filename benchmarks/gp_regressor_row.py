"""A later call of GPRegressor for one row, beside an earlier release. It needs a git clone."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE, ROWS = "3c87dab", 1000


def serve() -> None:
    """Fits once, and then answers one row for each line of input."""
    import numpy as np

    from icljax.sklearn import GPRegressor

    rng = np.random.default_rng(2026)
    x = rng.random((ROWS + 1, 4))
    y = np.sin(6 * x[:, 0]) * x[:, 1] + x[:, 2] ** 2 + 0.1 * rng.normal(size=len(x))
    fitted = GPRegressor().fit(x[:-1], y[:-1])
    for _ in sys.stdin:
        print(*np.ravel(fitted.predict(x[-1:], return_std=True)), flush=True)


def started(source: Path | str) -> subprocess.Popen:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(source)}
    return subprocess.Popen([sys.executable, __file__, "serve"], env=environment, **pipes)


def ask(server: subprocess.Popen) -> list[float]:
    print(file=server.stdin, flush=True)
    return [float(number) for number in server.stdout.readline().split()]


def main() -> None:
    import _measure
    import numpy as np

    root = Path(__file__).resolve().parents[1]
    archive = subprocess.check_output(["git", "archive", RELEASE, "icljax"], cwd=root)
    with tempfile.TemporaryDirectory() as old:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(old, filter="data")
        with started(root) as now, started(old) as release:
            np.testing.assert_allclose(ask(now), ask(release), atol=1e-6)
            times = _measure.race({"now": lambda: ask(now), "release": lambda: ask(release)})
    _measure.report("gp_regressor_row", {"rows": ROWS, "times": times})


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
