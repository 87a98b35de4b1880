"""A small transformer's training step beside PyTorch's, and how it grows."""

import json
import sys

import _measure
import _step
import jax

import icljax as icl

SIZE = _step.Size()


def scaled(context: str, depth: str, loop: str) -> dict:
    size = SIZE._replace(context=int(context), depth=int(depth))
    timing = _measure.race({"": _step.ours(size, loop == "True")}, rounds=2)[""]
    return timing | {"peak_mb": _measure.peak_megabytes()}


def main() -> None:
    peers = {
        f"torch_{mode}_{form}": _step.peer(SIZE, mode == "compile", form == "trimmed")
        for form in ("usual", "trimmed")
        for mode in ("eager", "compile")
    }
    times = _measure.race({"icljax": _step.ours(SIZE)} | peers, rounds=15)
    peak = _step.best_rate(2048 if jax.default_backend() == "cpu" else 8192)
    sizes = {
        "base": (SIZE.context, SIZE.depth, False),
        "ten_times_the_context": (10 * SIZE.context, SIZE.depth, False),
        "ten_times_the_depth_as_a_loop": (SIZE.context, 10 * SIZE.depth, True),
    }
    result = {
        "times": times,
        "speedup": {name: round(times[name]["ms"] / times["icljax"]["ms"], 2) for name in peers},
        "peak_gflops": round(peak / 1e9),
        "fraction_of_peak": round(1e3 * SIZE.flops / times["icljax"]["ms"] / peak, 2),
        "scaling": {
            name: _measure.in_fresh_process(__file__, *size) for name, size in sizes.items()
        },
    }
    _measure.report("training_step", result)


if __name__ == "__main__":
    icl.use_all_cores()
    if len(sys.argv) > 1:
        print(json.dumps(scaled(*sys.argv[1:])))
    else:
        main()
