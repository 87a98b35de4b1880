import helpers
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import icljax as icl
from icljax.flax import Module


def test_a_flax_module_trains_what_it_is_told_to_and_gives_the_model_back():
    model, prompt = icl.construct.least_squares(2, 3, ridge=0.1), helpers.prompt()
    layer = Module(model, trainable="step_size")
    optimizer = nnx.Optimizer(layer, optax.sgd(1.0), wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(prompt).mean.sum())(m)))(layer, optimizer)
    slope = jax.jit(jax.grad(lambda m: icl.predict(m, prompt).mean.sum()))(model).tied["step_size"]
    assert jnp.abs(slope).min() > 0
    helpers.close(layer.model, model.with_tied(step_size=model.tied["step_size"] - slope), 1e-6)
    standard = Module(helpers.standard(loop=True)).model
    assert standard.embedding.calibrated == 1
    for other in (standard, icl.symbols.init(helpers.KEY, 3, 2, 4, 1)):
        back = nnx.merge(*nnx.split(Module(other))).model
        assert jax.tree.structure(back) == jax.tree.structure(other)
        helpers.close(back, other, 0)
