"""What is tried on a few tasks before a model is trained or scored on many."""

import functools
from collections.abc import Callable, Mapping

import jax

from icljax import heads
from icljax._core import checks
from icljax._core.types import PyTree
from icljax._evaluate import losses
from icljax._evaluate.losses import Loss
from icljax.distributions import check_classes, check_counts
from icljax.model import (
    Transformer,
    check_length,
    check_padding,
    check_prefixes,
    function_of,
    predict,
    predict_prefixes,
    takes_prefixes,
)
from icljax.priors import Prior, check_order, draw, examples, is_built_in, padded_example
from icljax.prompt import Prompt, Task

_CLASS_TASKS = 256


def check(
    build: Callable[[PyTree], PyTree],
    params: PyTree,
    prior: Prior,
    context: tuple[int, int],
    queries: int,
    scores: Mapping[str, Loss | None],
    trainable: tuple[bool, ...] = (),
    prefixes: bool = False,
) -> None:
    """Refuses a model, prior or score that would silently give wrong numbers, even under jit.

    Args:
        build, params: The model is `build(params)`.
        prior, context, queries: Decide the tasks.
        scores: The losses or metrics, by what an error should call them. None is the default.
        trainable: Which leaves of `params` are about to train.
        prefixes: Whether the model is about to be scored at every position.
    """
    functions: dict[str, Callable] = {name: f for name, f in scores.items() if callable(f)}
    if named := [score for score in scores.values() if not callable(score)]:
        models: list = []  # traced, so that a constructor checks no values
        jax.eval_shape(lambda params: models.append(build(params)), params)
        _check_prompts(models[0], prior, context, queries, bool(trainable))
        if callable(models[0]):
            functions["The model's prediction"] = lambda model, task: predict(model, task.prompt)
            if prefixes or (trainable and _draws_sequences(prior, context, queries)):
                _check_causal(build, params, prior, context, queries, trainable)
        if {*named} & {*losses.OF_POSTERIORS} and not is_built_in(prior):
            functions["The prior's posterior"] = lambda _, task: prior.posterior(task.prompt)

    def answer(function: Callable, given: tuple[PyTree, Task], prompt: Prompt) -> PyTree:
        return function(function_of(build(given[0])), given[1].replace(prompt=prompt))

    check_order(prior, context, queries)
    if functions and (task := padded_example(prior, context, queries)) is not None:
        for name, function in functions.items():
            check_padding(
                name, functools.partial(answer, function), (params, task), task.prompt, trainable
            )


def _draws_sequences(prior: Prior, context: tuple[int, int], queries: int) -> bool:
    task = jax.eval_shape(lambda: draw(jax.random.key(0), prior, context, queries))
    return isinstance(task, Task) and task.prompt.ordered


def _check_causal(
    build: Callable[[PyTree], PyTree],
    params: PyTree,
    prior: Prior,
    context: tuple[int, int],
    queries: int,
    trainable: tuple[bool, ...],
) -> None:
    """A function that predicts every prefix at once could learn to read the answers."""
    found: list[bool] = []
    jax.eval_shape(lambda params: found.append(takes_prefixes(function_of(build(params)))), params)
    if found[0] and isinstance(tasks := examples(prior, (context[1],) * 2, queries, 1), Task):
        check_prefixes(
            lambda params, prompt: predict_prefixes(function_of(build(params)), prompt),
            params,
            jax.tree.map(lambda a: a[0], tasks.prompt),
            trainable,
        )


def _check_prompts(
    model: PyTree, prior: Prior, context: tuple[int, int], queries: int, training: bool
) -> None:
    """Names a label that the head does not take, or a context too long to train on.

    Once compiled, those would only be flagged, and training reads no flags.
    """
    if not isinstance(model, Transformer):
        return
    head, limited = model.head, training and model.embedding._longest(model.registers) is not None
    if not isinstance(head, heads.Categorical | heads.LatentCounts) and not limited:
        return
    drawing = jax.make_jaxpr(lambda: draw(jax.random.key(0), prior, context, queries))()
    if checks.is_traced(drawing.consts):  # the trial would use stand-ins, whose labels mean nothing
        return
    if isinstance(tasks := examples(prior, (context[1],) * 2, queries, _CLASS_TASKS), Task):
        if limited:
            check_length(model, tasks.prompt)
        if isinstance(head, heads.Categorical):
            check_classes(tasks.prompt.y, head.classes, tasks.prompt.mask)
            check_classes(tasks.target, head.classes)
        if isinstance(head, heads.LatentCounts):
            check_counts(tasks.prompt.y, tasks.prompt.mask)
            check_counts(tasks.target)
