"""The solvers, and the base classes for a solver of your own.

A constructor checks its arguments, gathers them into a problem, and hands that to the solver. You
choose a built-in solver by its name, or pass an instance to set its options:

>>> solver = icl.construct.solvers.LinearConjugateGradients(implicit=False)
>>> icl.construct.least_squares(dim=2, depth=9, solver=solver).depth
9
"""

from icljax.construct._cg import GPConjugateGradients, LinearConjugateGradients
from icljax.construct._gp._chebyshev import GPChebyshev
from icljax.construct._gp._gram_schmidt import GPGramSchmidt
from icljax.construct._gp._newton_schulz import GPNewtonSchulz
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._richardson import GPMomentum, GPRichardson
from icljax.construct._gp._solver import GPSolver
from icljax.construct._linear._descent import LinearChebyshev, LinearDescent, LinearMomentum
from icljax.construct._linear._newton import LinearNewtonSchulz, LinearWhitening
from icljax.construct._linear._solver import LinearProblem, LinearSolver
from icljax.construct._local._descent import LocalChebyshev, LocalDescent
from icljax.construct._local._solver import LocalProblem, LocalSolver
from icljax.construct._local._whitening import LocalWhitening
from icljax.construct._solver import Solver

__all__ = [
    "GPChebyshev",
    "GPConjugateGradients",
    "GPGramSchmidt",
    "GPMomentum",
    "GPNewtonSchulz",
    "GPProblem",
    "GPRichardson",
    "GPSolver",
    "LinearChebyshev",
    "LinearConjugateGradients",
    "LinearDescent",
    "LinearMomentum",
    "LinearNewtonSchulz",
    "LinearProblem",
    "LinearSolver",
    "LinearWhitening",
    "LocalChebyshev",
    "LocalDescent",
    "LocalProblem",
    "LocalSolver",
    "LocalWhitening",
    "Solver",
]
