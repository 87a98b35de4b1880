"""How the recurrent layers' time and memory grow, and a stream of a million tokens."""

import json
import sys
import time

import _measure
import jax
import numpy as np

import icljax as icl

HEADS, COLUMNS, SIZES = 4, 64, (10**4, 10**5)
DIM, PIECE, PIECES = 8, 10**4, 100


def growth(name: str, gradient: bool) -> list[dict]:
    """Memory is that of the compiled program's arguments, results and working space."""
    layer = getattr(icl.attention, name)
    heads = jax.vmap(lambda q, k, v, rate, decay: layer(q, k, v, rate=rate, decay=decay))
    run = jax.grad(lambda given: (heads(*given) ** 2).sum()) if gradient else lambda g: heads(*g)
    rng, runs, sizes = np.random.default_rng(0), {}, {}
    for n in SIZES:
        rows = rng.normal(size=(3, HEADS, n, COLUMNS)) / COLUMNS**0.5
        gates = rng.uniform(size=(HEADS, n)), rng.uniform(0.96, 1, (HEADS, n))
        given = [jax.numpy.asarray(a, "float32") for a in (*rows, *gates)]
        program = jax.jit(run).lower(given).compile()
        used, runs[n] = program.memory_analysis(), lambda p=program, g=given: p(g)
        sizes[n] = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    times = _measure.race(runs, rounds=3 if name == "ridge" else 7)
    return [{"n": n, "ms": times[n]["ms"], "mb": round(sizes[n] / 1e6, 1)} for n in SIZES]


def stream(name: str) -> dict:
    """Predicts each point of a noisy linear function from all those before it."""
    if name == "online_ridge":
        model = icl.construct.online_ridge(DIM, penalty=0.1, decay=0.999)
    else:
        model = icl.init(jax.random.key(0), DIM, width=64, depth=2, attention=name)
    rng, began, ok = np.random.default_rng(0), time.perf_counter(), 0
    w, encoded = rng.normal(size=DIM) / DIM**0.5, None
    for _ in range(PIECES):
        x = rng.normal(size=(PIECE, DIM))
        piece = icl.Prompt.sequence(x @ w + 0.3 * rng.normal(size=PIECE), x)
        encoded = encoded or icl.encode(model, icl.Prompt.sequence(piece.y[:0], x[:0]))
        ok += int(encoded.predict_prefixes(piece).ok.sum())
        encoded = encoded.extend(piece)
    kept = sum(a.nbytes for a in jax.tree.leaves(encoded))
    seconds, peak = round(time.perf_counter() - began, 1), _measure.peak_megabytes()
    return {"seconds": seconds, "peak_mb": peak, "kept_kb": round(kept / 1e3, 1), "ok": ok}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(stream(sys.argv[1])))
    else:
        layers = ("delta", "ridge")
        passes = {"forward": False, "gradient": True}
        result = {
            "growth": {f"{n}, {p}": growth(n, passes[p]) for n in layers for p in passes},
            "stream": {
                n: _measure.in_fresh_process(__file__, n) for n in (*layers, "online_ridge")
            },
        }
        _measure.report("streaming", result)
