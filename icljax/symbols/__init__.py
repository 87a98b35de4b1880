"""Classifying strings of symbols that training never saw (Guan and Bradic, arXiv 2605.07120).

The bounds and the kernel are our own derivations of that paper's mechanisms, not its theorems.
"""

from icljax.symbols._abstraction import abstract
from icljax.symbols._certify import NAMES, Certificate, certify
from icljax.symbols._construction import as_prompt, classifier
from icljax.symbols._data import diversity
from icljax.symbols._graph import collision_graph
from icljax.symbols._kernel import FrozenKernel, check_symmetry
from icljax.symbols._logistic import logistic_regression
from icljax.symbols._model import Strings, TokenModel, init, tokenize
from icljax.symbols._probability import a_priori_interval, order_statistic, sampled_costs
from icljax.symbols._substitution import Substitution, draw, generator, sample
from icljax.symbols._templates import checked, copying, equality, literals, majority

__all__ = [
    "Certificate",
    "FrozenKernel",
    "Substitution",
    "TokenModel",
    "a_priori_interval",
    "abstract",
    "as_prompt",
    "certify",
    "check_symmetry",
    "classifier",
    "collision_graph",
    "copying",
    "diversity",
    "equality",
    "init",
    "logistic_regression",
    "majority",
    "sample",
    "sampled_costs",
    "tokenize",
]
