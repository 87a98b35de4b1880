"""What the solvers of every problem share: their names, options and depth."""

from typing import ClassVar, Self

from icljax._core import checks, limits, registry
from icljax._core.pytree import Pytree
from icljax.model import Transformer, bind, validate, width


class Solver(Pytree):
    """The base of `GPSolver`, `LinearSolver` and `LocalSolver`.

    A subclass declares its own settings as fields, and may set these without an annotation.

    Attributes:
        name: A string that `solver=` then accepts, for this class with its default fields.
        options: The constructor's optional arguments that this solver uses, such as "spectrum". The
            constructor refuses the others, so that none is ignored in silence.
    """

    name: ClassVar[str | None] = None
    options: ClassVar[tuple[str, ...]] = ()
    _named: ClassVar[dict[str, type["Solver"]]]  # all the solvers for one problem, by name

    @property
    def least_depth(self) -> int:
        """The constructor refuses a smaller depth."""
        return 1

    def __init_subclass__(cls, tag: str | None = None) -> None:
        super().__init_subclass__(tag)
        if Solver in cls.__bases__:
            cls._named = {}
        if (name := vars(cls).get("name")) is not None:
            if name in cls._named and registry.is_ours(cls._named[name]):
                raise ValueError(f"icljax has a solver named {name!r}. Give yours another name.")
            cls._named[name] = cls

    @classmethod
    def _find(cls, solver: "str | Solver", **given: object) -> Self:
        """Reads a `solver=` argument, and checks it against the options that were given."""
        if isinstance(solver, str):
            checks.one_of("solver", solver, cls._named)
            solver = cls._named[solver]()
        if not isinstance(solver, cls):
            raise ValueError(
                f"solver must be a name, or an instance of {cls.__name__}; got {solver}."
            )
        for option, value in given.items():
            if value is not None and option not in solver.options:
                users = [repr(n) for n, kind in cls._named.items() if option in kind.options]
                raise ValueError(
                    f"The {solver._label()!r} solver takes no {option}. "
                    f"Use solver={' or '.join(users)}."
                )
        return solver

    def _label(self) -> str:
        return vars(type(self)).get("name") or type(self).__name__

    def _built(self, problem: object, depth: int) -> Transformer:
        """Calls `build`, and checks both the depth and the result."""
        depth = checks.integer(f"The depth of a {self._label()} model", depth, self.least_depth)
        limits.check_count("The solver", depth, "layers", 10**8, "Lower depth.")
        model = self.build(problem, depth)  # type: ignore[attr-defined]
        checks.instance(f"What {type(self).__name__}.build returns", model, Transformer, "a model")
        if (outputs := getattr(problem, "outputs", 1)) > 1:
            self._check_outputs(model, outputs)
        return model

    def _check_outputs(self, model: Transformer, outputs: int) -> None:
        try:
            if model.outputs != outputs or width(model.registers["y"]) != outputs:
                raise ValueError("Its embedding and its register y must follow problem.outputs.")
            validate(bind(model))
        except ValueError as error:
            name = type(self).__name__
            raise ValueError(
                f"The solver {name} does not take outputs={outputs}. {error}"
            ) from None

    def _lacks(self, method: str) -> ValueError:
        return ValueError(f"The solver {type(self).__name__} does not define {method}.")
