"""From the last layer to a prediction: `read_out`, then `diagnose`, then `checked_prediction`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import cast
from icljax._core.scores import map_blocks
from icljax._core.types import Scalar
from icljax.distributions import Categorical, Diagnostics, Prediction, blanked, gathered, joined
from icljax.model._maps import State, touched
from icljax.model._optimise.registers import SeparateRegisters
from icljax.model._tally import Tally, Totals
from icljax.model._target import Target, ran_away, reach
from icljax.model._transformer import Transformer
from icljax.prompt import Prompt, keep, label_shape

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
    return gathered(target.diagnose(*arguments), shape=label_shape(prompt))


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
    earlier: Totals | None = None,
) -> Prediction:
    """The head's prediction, with what the embedding and the target say of it.

    `earlier` is the whole context's tally, if the prompt may have lost some of its points.
    """
    tally = Tally(keep(prompt) & (earlier is None), earlier=earlier)
    (far, most), shape = limits_of(model, prompt, tally), finite.shape + label_shape(prompt)
    out = apply_head(model, readouts, finite, gathered(found, far, shape=shape))
    model, prompt, judged = jax.lax.stop_gradient((model, prompt, out))

    def run(labels: Array) -> State:
        return rerun(model, prompt.replace(y=labels, query=prompt.x[:1]))

    if (target := model.target) is None:
        more = Diagnostics(empty=tally.count[0] == 0), ran_away(judged, most)
    else:
        more = target.compare(prompt, judged), Diagnostics(diverged=target.unstable(prompt, run))
    out._set(diagnostics=gathered(out.diagnostics, *more, shape=shape))
    return out


def limits_of(model: Transformer, prompt: Prompt, tally: Tally) -> tuple[Diagnostics, Array]:
    """Flags the queries that are out of range, and gives the `reach` of each."""
    model, prompt = jax.lax.stop_gradient((model, prompt))
    far = model.embedding._out_of_range(model.registers, model.head, prompt, tally)
    units = None if model.embedding.y_scale is None else model.embedding._label_units()
    return Diagnostics(out_of_range=far), reach(prompt, units, tally)


def head_of(model: Transformer, readouts: Array) -> Prediction:
    """What the head makes of the read-outs, for each of the outputs."""
    head, embedding = model.head, model.embedding

    def predict(rows: Array, shift: Scalar, scale: Scalar) -> Prediction:
        out, name = head.predict(rows, shift, scale), f"What {type(head).__name__}.predict returns"
        checks.instance(name, out, Prediction, "an icljax.Point, or another icljax.Prediction")
        shape = rows.shape[:1]
        if not hasattr(out, "diagnostics") or jnp.shape(vars(out).get("mean", rows[:, 0])) != shape:
            raise ValueError(f"{name} must have diagnostics, and a mean of shape {shape}.")
        return out

    if model.outputs == 1:
        return predict(readouts, *embedding._label_units())
    rows = readouts.reshape(len(readouts), 1, head.width, model.outputs)
    return joined(jax.vmap(lambda row: embedding._each_output(predict, row))(rows), axes=2)


def apply_head(
    model: Transformer, readouts: Array, finite: Array, found: Diagnostics
) -> Prediction:
    """Turns read-outs into the head's prediction."""
    # After the head, so that a NaN cannot reach the gradient of a weight that queries share.
    out = blanked(head_of(model, readouts), finite)
    shape = finite.shape + (model.outputs,) * (model.outputs > 1)
    columns = jnp.moveaxis(readouts.reshape(len(finite), model.head.width, *shape[1:]), 1, 0)
    given = jax.lax.stop_gradient((out, columns, model.embedding._label_units()))
    found = _through_head(gathered(found, shape=shape), *given)
    out._set(diagnostics=gathered(found, out.diagnostics, shape=shape))
    return out


def _through_head(found: Diagnostics, out: Prediction, columns: Array, units: tuple) -> Diagnostics:
    """Widens the error bounds of the read-outs by whatever the head changed in them."""
    if isinstance(out, Categorical):
        return found
    shift, scale = (jnp.broadcast_to(unit, columns.shape[1:]) for unit in units)
    error, variance = found.error_bound, None
    if error is not None:
        error += jnp.abs(out.mean - shift - scale * columns[0])
    if found.variance_bound is not None and hasattr(out, "variance") and len(columns) > 1:
        variance = found.variance_bound + jnp.abs(out.variance - scale**2 * columns[1])
    return found.replace(error_bound=error, variance_bound=variance)
