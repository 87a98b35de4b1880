"""Training and evaluation refuse a head that does not suit the prior's labels."""

import functools

import helpers
import pytest
from helpers import KEY

import icljax as icl
from icljax import priors

LINES, RANGE = priors.Linear(2, 0.1), (4, 16)


@pytest.mark.parametrize(
    "call",
    [functools.partial(icl.pretrain, steps=1), functools.partial(icl.evaluate, tasks=2)],
    ids=["pretrain", "evaluate"],
)
@pytest.mark.parametrize(
    ("head", "prior", "message"),
    [
        (icl.heads.Point(), lambda: priors.Logistic(2, 3), r"heads\.Categorical\(3\)"),
        (icl.heads.Gaussian(), lambda: priors.Pool(KEY, priors.Logistic(2), 2), "are classes"),
        (icl.heads.Categorical(2), lambda: LINES, "labels are numbers"),
    ],
)
def test_a_head_must_suit_the_priors_labels(call, head, prior, message):
    with pytest.raises(ValueError, match=message):
        call(KEY, helpers.standard(depth=1, head=head), prior(), context=4)


def test_evaluate_refuses_a_samplers_labels_that_are_not_classes():
    model = icl.construct.logistic(icl.kernels.Linear(), 0.1, 2, 1)
    with pytest.raises(ValueError, match="not one of the classes"):
        icl.evaluate(KEY, model, LINES.sample, 2, 4)
