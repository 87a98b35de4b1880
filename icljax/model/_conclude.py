"""From the last layer to a prediction: `read_out`, then `diagnose`, then `checked_prediction`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import cast
from icljax._core.scores import map_blocks
from icljax.distributions import Categorical, Diagnostics, Prediction, gathered
from icljax.model._maps import State, touched
from icljax.model._optimise.registers import SeparateRegisters
from icljax.model._target import Target, ran_away
from icljax.model._transformer import Transformer
from icljax.prompt import Prompt

_MOST_PAIRS = 2**25  # of a query and a point, among the queries that are diagnosed together


def read_out(model: Transformer, queries: State, prompt: Prompt) -> Array:
    """What the head reads, in the prompt's dtype."""
    tokens = SeparateRegisters(model.registers, cast(queries, prompt.dtype))
    return tokens._through(model.norm).read(model.readout)


def read_by_read_out(model: Transformer) -> frozenset[str]:
    return frozenset(model.registers.names) if model.norm else touched([model.readout])


def target_reads_stream(model: Transformer) -> bool:
    """Whether the target reads the context's last layer, which otherwise may never be computed."""
    return model.target is not None and type(model.target).diagnose is not Target.diagnose


def diagnose(
    model: Transformer, prompt: Prompt, context: State, query: State, readout: Array
) -> Diagnostics:
    """What the target says of one query, from inside the model."""
    target, arguments = jax.lax.stop_gradient(
        (model.target or Target(), (prompt, context, query, readout))
    )
    return gathered(target.diagnose(*arguments), shape=())


def diagnose_each(
    model: Transformer, prompt: Prompt, context: State, queries: State, readouts: Array
) -> Diagnostics:
    """`diagnose` for each of the queries that share a sequence."""

    def one(query: Array, row: State, readout: Array) -> Diagnostics:
        return diagnose(model, prompt.replace(query=query[None]), context, row, readout)

    most = max(1, _MOST_PAIRS // len(prompt.x))
    return map_blocks(
        jax.vmap(one), (prompt.query, queries if target_reads_stream(model) else {}, readouts), most
    )


def checked_prediction(
    model: Transformer,
    prompt: Prompt,
    readouts: Array,
    finite: Array,
    found: Diagnostics,
    rerun: Callable[[Transformer, Prompt], State],
) -> Prediction:
    """The head's prediction, with what the embedding and the target say of it."""
    far = model.embedding._out_of_range(model.registers, model.head, prompt)
    found = gathered(found, Diagnostics(out_of_range=far), shape=finite.shape)
    out = apply_head(model, readouts, finite, found)
    model, prompt, judged = jax.lax.stop_gradient((model, prompt, out))
    target = model.target or Target()

    def run(labels: Array) -> State:
        return rerun(model, prompt.replace(y=labels, query=prompt.x[:1]))

    more = target.compare(prompt, judged), Diagnostics(diverged=target.unstable(prompt, run))
    found = gathered(
        out.diagnostics, *more, runaway_flags(model, prompt, judged), shape=finite.shape
    )
    out._set(diagnostics=found)
    return out


def runaway_flags(
    model: Transformer, prompt: Prompt, out: Prediction, prefixes: bool = False
) -> Diagnostics:
    """Flags a runaway mean, in a model that has no target to judge it."""
    units = None if model.embedding.y_scale is None else model.embedding._label_units()
    return ran_away(prompt, out, units, prefixes) if model.target is None else Diagnostics()


def apply_head(
    model: Transformer, readouts: Array, finite: Array, found: Diagnostics
) -> Prediction:
    """Turns read-outs into the head's prediction."""
    out = model.head.predict(readouts, *model.embedding._label_units())
    name = f"What {type(model.head).__name__}.predict returns"
    checks.instance(name, out, Prediction, "an icljax.Point, or another icljax.Prediction")
    if not hasattr(out, "diagnostics") or jnp.shape(vars(out).get("mean", finite)) != finite.shape:
        raise ValueError(f"{name} must have diagnostics, and a mean of shape {finite.shape}.")

    def masked(values: Array) -> Array:
        if not jnp.issubdtype(values.dtype, jnp.floating) or values.shape[:1] != finite.shape:
            return values
        return jnp.where(jnp.broadcast_to(finite, values.T.shape).T, values, jnp.nan)

    # After the head, so that a NaN cannot reach the gradient of a weight that queries share.
    arrays = {name: a for name, a in vars(out).items() if isinstance(a, Array) and name != "edges"}
    out._set(**{name: masked(values) for name, values in arrays.items()})
    found = _through_head(
        found, *jax.lax.stop_gradient((out, readouts, model.embedding._label_units()))
    )
    out._set(diagnostics=gathered(found, out.diagnostics, shape=finite.shape))
    return out


def _through_head(
    found: Diagnostics, out: Prediction, readouts: Array, units: tuple
) -> Diagnostics:
    """Widens the error bounds of the read-outs by whatever the head changed in them."""
    if isinstance(out, Categorical):
        return found
    (shift, scale), error, variance = units, found.error_bound, None
    if error is not None:
        error += jnp.abs(out.mean - shift - scale * readouts[:, 0])
    if found.variance_bound is not None and hasattr(out, "variance") and readouts.shape[1] > 1:
        variance = found.variance_bound + jnp.abs(out.variance - scale**2 * readouts[:, 1])
    return found.replace(error_bound=error, variance_bound=variance)
