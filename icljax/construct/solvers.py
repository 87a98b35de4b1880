"""The base classes for a solver of your own, and the solvers that have options to set.

A constructor checks its arguments, gathers them into a problem, and hands that to the solver. You
choose a built-in solver by its name, or pass an instance to set its options:

>>> solver = icl.construct.solvers.LinearConjugateGradients(implicit=False)
>>> icl.construct.least_squares(dim=2, depth=9, solver=solver).depth
9
"""

from icljax.construct._cg import GPConjugateGradients, LinearConjugateGradients
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._solver import GPSolver
from icljax.construct._linear._descent import LinearDescent
from icljax.construct._linear._solver import LinearProblem, LinearSolver
from icljax.construct._local._descent import LocalDescent
from icljax.construct._local._solver import LocalProblem, LocalSolver
from icljax.construct._solver import Solver

__all__ = [
    "GPConjugateGradients",
    "GPProblem",
    "GPSolver",
    "LinearConjugateGradients",
    "LinearDescent",
    "LinearProblem",
    "LinearSolver",
    "LocalDescent",
    "LocalProblem",
    "LocalSolver",
    "Solver",
]
