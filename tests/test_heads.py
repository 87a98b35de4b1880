"""A user's head is as good as ours."""

import helpers
import jax
import parts
import pytest
from parts import descent, subclass

import icljax as icl

SMALL = {"batch_size": 4, "context": 8, "queries": 4, "devices": jax.devices()[:1]}


def test_the_bound_covers_what_a_head_changes():
    doubled = subclass(icl.heads.Point, predict=lambda _, z, *units: icl.Point(2 * z[:, 0]))
    model = icl.construct.least_squares(1, 30).replace(head=doubled())
    helpers.close(icl.predict(model, icl.Prompt([1], [3], [1])).diagnostics.error_bound, 3, 1e-4)


@pytest.mark.slow
def test_a_head_trains_by_its_own_loss_and_keeps_its_constants():
    model, prior = helpers.standard(depth=1, head=parts.LaplaceHead()), icl.priors.Linear(2, 0.1)
    run = icl.pretrain(helpers.KEY, model, prior, 5, checkpoint_dir="run", **SMALL)
    assert (model.head.default_loss, run.model.head.least) == ("log_loss", model.head.least)
    assert run.model.head.gain != model.head.gain
    assert icl.train.load_checkpoint("run").head.powers == (1, 2)
    scores = icl.evaluate(helpers.KEY, run.model, prior, 8, 8)
    assert sorted(scores) == ["log_loss", "ok", "risk", "squared_error"]


def test_a_heads_width_may_be_a_field():
    head = subclass(icl.heads.Head, {"width": int}, width=icl.static(default=1))(5)
    assert helpers.standard(head=head).readout.matrix.shape == (8, 5)


def headed(**attributes):
    model = descent(0.5, head=subclass(icl.heads.Head, **attributes)())
    return icl.predict(model, icl.Prompt([1], [1], [1, 2]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: headed(), "Mine must set width"),
        (lambda: headed(width=1), "Mine must define predict"),
        (lambda: headed(width=1, predict=lambda _, z, *units: z), "must be an icljax.Point, or"),
        (
            lambda: headed(width=1, predict=lambda _, z, *units: icl.Point(z)),
            r"mean of shape \(2,\)",
        ),
        (lambda: headed(constants=("noise")), "must be a tuple of its fields"),
    ],
)
def test_mistakes_in_a_head_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
