"""Choosing the cheapest solver that meets a tolerance."""

import functools

import numpy as np

from icljax import construct
from icljax._core import schedules
from icljax.distributions import Prediction
from icljax.kernels import Kernel
from icljax.model import Block, Loop, Transformer, predict
from icljax.sklearn import _base
from icljax.sklearn._gp_cost import Job, check_seconds, warn_if_long

_DEEPEST, _EPS = 2**14, float(np.finfo(float).eps)
_CG_STEPS = tuple(2**k for k in range(4, 13))
_QUERIES = 1000  # that a solver is costed for
_COMPILE = 2  # seconds, for each depth that conjugate gradients try
_TRIALS = 0.25  # the share of the best known cost that those trials may take
_depth_for_values = functools.partial(construct.gp_depth, derivatives=False)


class Chooser:
    """Builds the model for standardised labels. Given a `depth`, it has that many layers."""

    def __init__(
        self,
        kernel: Kernel,
        noise: float,
        context: tuple[np.ndarray, np.ndarray],
        tolerance: float,
        depth: int | None,
    ):
        self.kernel, self.noise, self.context = kernel, noise, context
        self.tolerance, self.depth = tolerance, depth
        (self.rows, self.dim), x = context[0].shape, context[0]
        self.size, self.most = _base.padded_size(self.rows), depth or _DEEPEST
        self.variances = np.asarray(kernel.diagonal(x))
        self.spectrum = noise**2, noise**2 + self.variances.sum()

    def choose(self) -> tuple[Transformer, Job, bool]:
        """The model, the job of its non-empty layers, and whether it surely meets the tolerance."""
        jobs = [self._newton_schulz(), *([self._chebyshev()] if self.kernel.bounded else [])]
        enough = (job for job in jobs if job.fits and job.depth <= self.most)
        known = min(map(self._rounded, enough), key=_cost, default=None)
        job = self._conjugate_gradients(known) or known or self._best_effort(jobs)
        model = self._build(job, job is known)
        if empty := (self.depth or job.depth) - job.depth:
            model = model.replace(blocks=(*model.blocks, Loop(Block(), empty)))
        lo, hi = self.spectrum
        return model, job, job is known and self.tolerance > _EPS * hi / lo

    def _job(self, solver: str, depth: int) -> Job:
        return Job(solver, depth, self.size, self.dim)

    def _chebyshev(self) -> Job:
        depth = _depth_for_values(self.kernel, self.noise, self.rows, self.tolerance, dim=self.dim)
        return self._job("chebyshev", depth)

    def _newton_schulz(self) -> Job:
        # For a kernel that is not bounded, a tolerance is in units of the prior at the query.
        unit = 1 if self.kernel.bounded else max(1, 100 * self.variances.max())
        # One more layer squares the error, so it is cheap to keep a tiny deviation's digits too.
        arguments = self.kernel, self.noise, self.rows, min(self.tolerance, self.noise / 10) / unit
        options = {"solver": "newton_schulz", "spectrum": self.spectrum, "dim": self.dim}
        return self._job("newton_schulz", _depth_for_values(*arguments, **options))

    def _rounded(self, job: Job) -> Job:
        """Rounds the depth up, so that similar fits share one compiled program."""
        if job.solver == "chebyshev":
            depth = max(16, 1 << (job.depth - 1).bit_length())
        else:
            step = 16 if job.size <= 256 else 4 if job.size <= 2048 else 1
            depth = job.depth + -job.depth % step
        return job._replace(depth=min(depth, self.most))

    def _conjugate_gradients(self, rival: Job | None) -> Job | None:
        """Doubles the number of steps until trial queries converge, or `rival` is the cheaper.

        Other queries may need more steps than the trial's, so the model gets half as many again.
        """
        (x, y), rng = self.context, np.random.default_rng(0)
        shifts = x.std(axis=0) * rng.normal(size=(_base.QUERIES, self.dim)) / 2
        prompt = _base.padded(x, y, x[rng.integers(self.rows, size=_base.QUERIES)] + shifts)
        limit, spent, warned = _cost(rival) if rival else np.inf, 0.0, False
        for job in (self._job("cg", 3 + 3 * steps) for steps in _CG_STEPS):
            spent += _COMPILE + job.seconds(_base.QUERIES)
            if job.depth > self.most or _cost(job) > limit or spent > _TRIALS * limit:
                break
            what, advice = f"Finding a depth for {self.rows:,} rows", "Fit a sample of the rows."
            check_seconds(what, max(spent, _cost(job)), advice)
            warned = warned or warn_if_long(what, spent, advice)
            if (bound(predict(self._build(job), prompt)) < self.tolerance / 10).all():
                return job._replace(depth=min(job.depth + (job.depth - 3) // 2, self.most))
        return None

    def _best_effort(self, jobs: list[Job]) -> Job:
        """The job to run when none is known to meet the tolerance."""
        if jobs[0].fits:
            return jobs[0]._replace(depth=self.most)
        return self._job("cg" if self.most >= 6 else "chebyshev", self.most)

    def _build(self, job: Job, enough: bool = True) -> Transformer:
        arguments, (lo, hi) = (self.kernel, self.noise, self.dim, job.depth), self.spectrum
        if job.solver != "newton_schulz":
            return construct.gp(*arguments, self.rows, solver=job.solver)
        if not enough:  # aiming at the whole spectrum would leave even its top unsolved
            lo = max(lo, hi * schedules.reachable(schedules.newton_step, job.depth - 2, _EPS))
        return construct.gp(*arguments, self.size, solver=job.solver, spectrum=(lo, hi))


def bound(out: Prediction) -> np.ndarray:
    """For each query, a bound on the errors of both its mean and its variance."""
    return np.max(np.array([out.diagnostics.error_bound, out.diagnostics.variance_bound]), axis=0)


def _cost(job: Job) -> float:
    return job.seconds(_QUERIES)
