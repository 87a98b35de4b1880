"""Fused attention without the hardware: splash is interpreted, and JAX's own reference for the
cuDNN call stands in for it. tests/accelerator compiles the real one."""

import functools
import re
from typing import NamedTuple

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close
from jax.experimental.pallas.ops.tpu import splash_attention

import icljax as icl
from icljax._core import cost, fused, hardware, scores, spread


class Device(NamedTuple):
    platform: str
    compute_capability: str = ""


DEVICES = {"cudnn": Device("gpu", "9.0"), "splash": Device("tpu")}
GAPS = np.random.default_rng(0).random(130) > 0.3
MASKS = {
    "none": None,
    "gaps": np.r_[[False] * 3, GAPS[3:]],
    "empty": np.zeros(130, bool),
}


@pytest.fixture
def calls(monkeypatch):
    seen, reference = [], jax.nn.dot_product_attention
    make = splash_attention.make_splash_mha_single_device

    def cudnn(q, k, v, implementation, **options):
        assert implementation == "cudnn"
        assert q.shape[-1] % 8 == len(q) % 2 == len(k) % 2 == 0
        seen.append("cudnn")
        return reference(q, k, v, implementation="xla", **options)

    def splash(*arguments, **options):
        seen.append("splash")
        return make(*arguments, **options, interpret=True)

    monkeypatch.setattr(jax.nn, "dot_product_attention", cudnn)
    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", splash)
    with jax.default_matmul_precision("highest"), jax.default_device(jax.devices("cpu")[0]):
        yield seen
    jax.clear_caches()  # they hold traces of the stand-ins


def definition(q, k, v, weight, mask, causal):
    visible = np.ones((len(q), len(k)), bool) & (True if mask is None else mask)
    kappa = jnp.exp(jnp.einsum("jhc,ihc->hji", q, k)) * (np.tril(visible) if causal else visible)
    total = kappa.sum(2).T[..., None] + (0 if weight is None else weight)
    return jnp.einsum("hji,ihc->jhc", kappa, v) / jnp.where(total == 0, 1, total)


def operands(rows, weight):
    rng = np.random.default_rng(1)
    shapes = (rows, 2, 5), (130, 2, 5), (130, 2, 3)
    return *(rng.normal(size=s).astype("f") / 2 for s in shapes), weight and np.float32(weight)


def value_and_gradients(function, arguments):
    out, backward = jax.vjp(function, *arguments)
    return out, backward(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))


@pytest.mark.parametrize("kernel", DEVICES)
@pytest.mark.parametrize(
    ("mask", "causal", "weight"),
    [
        ("none", False, None),
        ("gaps", False, None),
        ("empty", False, None),
        ("none", True, None),
        ("gaps", True, None),
        ("gaps", False, 40.0),
        ("gaps", True, 0.5),
        ("empty", False, 2.0),
    ],
)
def test_values_and_gradients_are_the_definitions(kernel, mask, causal, weight, calls):
    arguments, mask = operands(130 if causal else 7, weight), MASKS[mask]

    def ours(q, k, v, weight):
        with hardware.using(kernel=kernel):
            return fused.attention(
                q, k, v, None if mask is None else jnp.array(mask), causal, weight
            )

    found = jax.jit(functools.partial(value_and_gradients, ours))(arguments)
    assert set(calls) == {kernel}
    with jax.enable_x64(True):
        exact = functools.partial(definition, mask=mask, causal=causal)
        wide = jax.tree.map(np.float64, arguments)
        close(found, jax.jit(functools.partial(value_and_gradients, exact))(wide), 1e-5)


def test_the_key_that_makes_cudnns_count_even_is_not_seen(calls):
    q, k, v = (a[:129] for a in operands(7, None)[:3])
    with hardware.using(kernel="cudnn"):
        found = fused.attention(q, k, v, None, False, None)
    close(found, definition(q, k, v, None, None, False), 1e-5)


@pytest.mark.parametrize("kernel", DEVICES)
def test_a_gradient_can_be_differentiated_again(kernel, calls):
    (q, k, v, _), mask = operands(7, None), MASKS["gaps"]

    def second(attend):
        slope = jax.grad(lambda s: (attend(s * q, s * k, v) ** 2).sum())
        return jax.jit(lambda s: (jax.jacfwd(slope)(s), jax.grad(slope)(s)))(1.0)

    with hardware.using(kernel=kernel):
        found = second(lambda *a: fused.attention(*a, jnp.array(mask), False, None))
    close(found, second(lambda *a: definition(*a, None, mask, False)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "tolerance", "causal"), [("splash", 1e-4, True), ("cudnn", 0.05, False)]
)
def test_a_training_loss_is_the_same_fused(kernel, tolerance, causal, calls):
    model = helpers.perturbed(helpers.standard(causal=causal))
    options = {"context": (100, 130), "queries": 3, "bfloat16": kernel == "cudnn"}
    recipe = icl.train.Recipe(icl.priors.Linear(2), icl.train.muon(1), **options)

    def gradient(model):
        def loss(model):
            one = lambda key: recipe._objective(model, recipe.task(key), key)  # noqa: E731
            return jax.vmap(one)(jax.random.split(KEY)).sum()

        with hardware.using(devices=(DEVICES[kernel],)):
            leaves = jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(model))
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    expected = gradient(model.replace(fused=False))
    assert not calls
    assert np.linalg.norm(gradient(model) - expected) < tolerance * np.linalg.norm(expected)
    assert set(calls) == {kernel}


def test_where_a_kernel_is_not_used(calls):
    def trace(model, device, n=130):
        with hardware.using(devices=(device,)):
            jax.eval_shape(lambda: icl.predict(model, helpers.prompt(n)))
        return bool(calls)

    model = helpers.standard(fused=True)
    assert not trace(helpers.standard(), DEVICES["splash"])  # its caller may want jacfwd
    assert not trace(model, DEVICES["splash"], n=20)
    assert not trace(model, DEVICES["cudnn"])  # float32
    assert not trace(model.replace(bfloat16=True), Device("gpu", "7.5"))
    assert not trace(model.replace(bfloat16=True), Device("gpu", "gfx90a"))
    assert not trace(model.replace(constructed=True), DEVICES["splash"])
    assert trace(model.replace(bfloat16=True), DEVICES["cudnn"])


def calls_splash(function, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments)
    return "tpu_custom_call" in exported.mlir_module()


def test_splash_lowers_for_a_tpu_in_64_bit_mode_too(x64):
    model = helpers.standard("float32", fused=True, causal=True).replace(bfloat16=True)
    prompt = helpers.padded(helpers.prompt(200, dtype="float32"))

    def total(y, mask):
        return icl.predict(model, prompt.replace(y=y, mask=mask)).mean.sum()

    batch = jnp.stack([prompt.y] * 2), jnp.stack([prompt.mask] * 2)
    with hardware.using(devices=(DEVICES["splash"],)):
        assert calls_splash(jax.vmap(jax.grad(total)), *batch)


def test_on_several_tpus_splash_is_used_only_where_jit_need_not_split_it(monkeypatch):
    monkeypatch.setattr(hardware, "device", lambda: DEVICES["splash"])
    chips = jax.devices("cpu")
    monkeypatch.setattr(jax, "devices", lambda: chips)
    model, prompt = helpers.standard(depth=1, fused=True), helpers.prompt(130)
    mesh, each = spread.mesh(chips), jax.P(spread.AXIS)
    y = jax.device_put(jnp.stack([prompt.y] * len(chips)), jax.NamedSharding(mesh, each))
    means = jax.vmap(lambda y: icl.predict(model, prompt.replace(y=y)).mean)
    by_hand = jax.shard_map(means, mesh=mesh, in_specs=each, out_specs=each, check_vma=False)
    assert not calls_splash(means, y)
    assert calls_splash(by_hand, y)
    jax.clear_caches()  # they hold traces for a TPU


@pytest.mark.parametrize(("columns", "tokens"), [(128, 512), (200, 256), (512, 128), (520, None)])
def test_a_wider_head_gets_shorter_blocks_of_splash(columns, tokens):
    a = jax.ShapeDtypeStruct((1024, 1, columns), "float32")
    with hardware.using(kernel="splash"):
        assert fused.applies(*[np.zeros(a.shape, "f")] * 3, False, False) == bool(tokens)
        if tokens:
            slope = jax.grad(lambda a: fused.attention(a, a, a, None, False, None).sum())
            blocks = re.findall(
                r"Ref<?\w*>?\{f32\[(?:1,)?(\d+),\d+\]", str(jax.make_jaxpr(slope)(a))
            )
            assert max(map(int, blocks)) == tokens


@pytest.fixture
def cudnn_traces(monkeypatch):
    """JAX's own rules for the kernel need no cuDNN, once these two checks are out of the way."""
    module = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{module}.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(f"{module}.check_is_flash_attention", lambda *_, **__: None)


@pytest.mark.parametrize("kernel", DEVICES)
def test_a_kernels_work_is_counted(kernel, cudnn_traces):
    a = jax.ShapeDtypeStruct((8192, 2, 128), "bfloat16")
    with hardware.using(kernel=kernel):
        program = jax.make_jaxpr(lambda a: fused.attention(a, a, a, None, False, None))(a)
    assert 1 <= cost.of(program.jaxpr).operations / (4 * 8192**2 * 2 * 128) < 2


@pytest.mark.parametrize("mask", ["none", "gaps"])
def test_cudnns_backward_pass_takes_a_batch_of_cotangents(mask, cudnn_traces):
    q, k, v = (jnp.asarray(a, jnp.bfloat16) for a in operands(7, None)[:3])
    mask = None if MASKS[mask] is None else jnp.array(MASKS[mask])
    with hardware.using(kernel="cudnn"):
        slopes = jax.jacrev(lambda v: fused.attention(q, k, v, mask, False, None))
        assert jax.eval_shape(jax.vmap(slopes), v[None]).shape == (1, 7, 2, 3, *v.shape)


@pytest.mark.parametrize("kernel", DEVICES)
def test_a_jacobian_is_the_definitions(kernel, calls):
    (q, k, v, _), mask = operands(2, None), MASKS["gaps"]

    def jacobian(attend):
        return jax.jit(jax.jacrev(lambda *a: attend(*a)[:, 0, 0], (0, 1, 2)))(q, k, v)

    with hardware.using(kernel=kernel):
        found = jacobian(lambda *a: fused.attention(*a, jnp.array(mask), False, None))
    close(found, jacobian(lambda *a: definition(*a, None, mask, False)), 1e-5)


def test_bfloat16_does_not_round_the_logits():
    rng = np.random.default_rng(0)
    q, k, v = (jnp.asarray(rng.normal(size=(200, 1, 64)), jnp.bfloat16) for _ in range(3))
    (found,) = scores.attend(scores.Rule("softmax"), q[:, 0], k[:, 0], (v[:, 0],))
    with jax.enable_x64(True):
        exact = np.asarray(
            definition(*(np.asarray(a, float) for a in (q, k, v)), None, None, False)
        )
    assert found.dtype == jnp.bfloat16
    assert np.linalg.norm(np.asarray(found, float) - exact[:, 0]) < 0.004 * np.linalg.norm(exact)


@pytest.mark.parametrize(("heads", "tasks"), [(1, 1), (16, 1), (16, 8)])
def test_blocks_count_every_head_and_task(heads, tasks):
    a = jax.ShapeDtypeStruct((4096, 8), "float32")
    with hardware.using(devices=(DEVICES["cudnn"],), tasks=tasks):
        rule = scores.Rule("softmax")
        text = str(jax.make_jaxpr(lambda a: scores.attend(rule, a, a, (a,), heads=heads))(a))
    assert f"f32[{min(4096, 2**26 // (4096 * heads * tasks))},4096] = exp" in text
