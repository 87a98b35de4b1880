import helpers
import jax
import numpy as np
import pytest

import icljax as icl
from icljax.construct import learnable

pytestmark = pytest.mark.usefixtures("x64", "strict")


@pytest.mark.parametrize(
    ("name", "scores"),
    [("gp-softmax", True), ("gp-momentum", False), ("momentum", True)],
)
def test_it_is_the_same_function(name, scores):
    model, prompt = helpers.CONSTRUCTIONS[name](), helpers.prompt()
    helpers.close(
        *(icl.predict(m, prompt) for m in (learnable(model, scores=scores), model)), 1e-10
    )


@pytest.mark.parametrize("scores", [True, False])
def test_every_non_zero_weight_is_free_in_each_layer_and_the_zeros_stay(scores):
    model = icl.construct.gp(icl.kernels.RBF([1, 2]), 0.2, 2, 3, 8, solver="richardson")
    before, after = (
        icl.untie(m) for m in (model, helpers.perturbed(learnable(model, scores=scores)))
    )

    def entries(model):
        heads = [block.attention[0] for block in model.blocks[1:]]
        return np.ravel(jax.tree.leaves([(h.value, h.self_value, h.output) for h in heads]))

    used = entries(before) != 0
    assert ((entries(after) != 0) == used).all()
    assert len(np.unique(entries(after)[used] / entries(before)[used])) == used.sum()
    first, second = (block.attention[0].kernel.lengthscale for block in after.blocks[1:])
    assert (first != second).all() == scores
