"""The solver that gives the exact GP at every prefix of the context, in one causal pass."""

from icljax._core import depths
from icljax._core.numerics import epsilon
from icljax.construct._gp._gram_schmidt_layers import (
    LAYERS_PER_STEP,
    NARROW,
    WIDE,
    Rows,
    block,
    steps,
)
from icljax.construct._gp._gram_schmidt_target import CausalGPTarget
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._solver import GPSolver
from icljax.model import Attention, Block, Map, Registers, Skip, Tied, Transformer, concat


class GPGramSchmidt(GPSolver):
    """A causal model of width 7·max_context, in which each point is predicted from those before it.

    So `predict_prefixes` takes one pass, and `generate` reuses its memory. A step is four layers of
    linear attention and division. The first layer writes A and the last reads out, so there are
    (depth − 2) // 4 steps. A smooth kernel often needs about log₂(n·amplitude/noise) of them, and
    the hardest problems that we have tried need twice that. We have no proof of the rate.

    At any depth, the variance is that of the prediction's own error under the prior.

    >>> kernel = icl.kernels.RBF()
    >>> model = icl.construct.gp(kernel, 0.2, dim=1, depth=14, max_context=4, solver="gram_schmidt")
    >>> out = icl.predict_prefixes(model, icl.Prompt([0, 0.5, 1.5, 1], [1, 2, -1, 0], query=[]))
    >>> print(*(f"{mean:.4f}" for mean in out.mean))
    0.0000 0.8486 1.6214 0.7560
    """

    name, least_depth = "gram_schmidt", 2 + LAYERS_PER_STEP

    def build(self, problem: GPProblem, depth: int) -> Transformer:
        if (size := problem.max_context) is None:
            raise ValueError("Gram–Schmidt has a column for each point. Pass max_context.")
        if problem.attention == "softmax":
            raise ValueError(
                "Softmax attention centres x on the whole context, so it cannot be causal. For "
                "solver='gram_schmidt', leave attention at its default."
            )
        k, widths = problem.outputs, dict.fromkeys(WIDE, size) | dict.fromkeys(NARROW, 1)
        r = Registers(x=problem.dim, y=k, one=1, mean=k, variance=1, position=size, **widths)
        rows = Rows(r.position, r.one, *(r[name] for name in widths))

        def head(value: Map, output: Map, keys: str) -> Attention:
            return problem.summed(r, value, None, output, keys)

        start = block([rows.start(head, Tied("scale"))])
        mean = rows.earlier(r.a, r.position, r.y, r.mean)
        end = Block(mean, Skip(Tied("noise_variance") * r.d, r.variance))
        blocks, moments = (start, *steps([rows], depth - 2), end), (r.mean, r.variance.tile(k))
        model = problem.model(r, blocks, concat(*moments), scale=problem.noise**-2)
        return model.replace(
            embedding=model.embedding.replace(position="one_hot"),
            shared=True,
            target=CausalGPTarget(
                problem.kernel, problem.noise, problem.attention, self.name, True
            ),
        )

    def depth(self, problem: GPProblem, tolerance: float) -> int:
        """From a rule fitted to trials. If nothing bounds A, it covers all that the dtype can."""
        if problem.spectrum or problem.kernel.bounded:
            lo, hi = depths.interval(problem.spectrum or problem.bounds(preconditioned=False))
        else:
            lo, hi = epsilon(problem.noise), 1.0
        shrink, n = problem.shrinkage(tolerance), problem.max_context or 1
        return 2 + LAYERS_PER_STEP * depths.gram_schmidt(lo, hi, shrink, n)
