"""With one CPU device, as in a user's program, `pretrain` and `evaluate` still use every core.

The other tests have four devices, so this file runs itself in a process of its own.
"""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import icljax as icl
from icljax._core import cores, linalg, memory
from icljax._evaluate import sizes


def main():
    cores.count, check, used = lambda: 3, sizes.check_program, []

    def noting(job, traced, devices, *others, **named):
        check(job, traced, devices, *others, **named)
        used.append(len(devices))

    def same(found, expected, count):
        assert used.pop() == count
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert not isinstance(a, jax.Array) or a.devices() == set(jax.devices())
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)

    sizes.check_program, settings = noting, dict(jax.config.values)
    key, prior = jax.random.key(0), icl.priors.Linear(2)
    held = jax.device_put((key, prior), jax.devices()[0])  # as arrays that were restored may be
    model = jax.tree_util.Partial(lambda weights, prompt: prompt.query @ weights, np.ones(2))
    one, seen = {"devices": jax.devices()}, []

    def train(steps, batches=None, **options):
        shapes = {} if batches else {"batch_size": 5, "context": 4, "queries": 1}
        noisy = optax.chain(optax.add_noise(1e-4, 0.5, key=key), optax.sgd(0.01))
        source = batches or held[1]
        return icl.pretrain(held[0], model, source, steps, optimizer=noisy, **shapes, **options)

    watched = {"evaluate_every": 2, "evaluate_tasks": 4}
    expected = train(4, **one, **watched)
    train(2, checkpoint_dir="run", **watched)
    resumed = train(4, checkpoint_dir="run", callback=lambda _, m: seen.append(m), **watched)
    same((resumed, seen[-1]), (expected, expected.model), 3)

    x = np.random.default_rng(0).normal(size=(4, 5, 2))
    batches = [(x[:, :4], x[:, :4].sum(2), x[:, 4:], x[:, 4:].sum(2))]
    expected = train(3, batches, **one)
    same(train(3, batches), expected, 2)  # a third core would not make the shares smaller

    def zero(prompt):
        return 0 * prompt.query[:, 0]

    def in_numpy(prompt):
        return jax.pure_callback(zero, zero(prompt), prompt)

    expected = icl.evaluate(key, zero, prior, 7, 4, 1, **one)
    same(icl.evaluate(held[0], zero, held[1], 7, 4, 1), expected, 3)
    tied = jax.device_put(np.zeros(()), jax.devices()[0])
    found = icl.evaluate(key, lambda prompt: zero(prompt) + tied, prior, 7, 4, 1)
    same(found, expected, used[-1])
    same(icl.evaluate(key, in_numpy, prior, 7, 4, 1), expected, 1)
    memory.available = lambda: 16 * 10**6  # a task takes 5 MB, so three would take over half
    icl.evaluate(key, zero, prior, 7, 4, 60_000)
    assert used.pop() == 1
    cores._devices = None  # to copy a batch of 5 MB to each core would already be too much
    train(0, [tuple(np.zeros((4, 50_000, 2)[:axes], "float32") for axes in (3, 2, 3, 2))])
    assert (jax.config.values, jax.device_count()) == (settings, 1)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cores.count() == expected


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about a CPU")
def test_a_batch_of_factorisations_keeps_to_one_device_since_several_would_deadlock():
    """These matrices are too small to hang, so the model answers with its number of devices."""

    first = jax.random.key(0)

    def model(factorise, batch):
        def count(weight, prompt):
            matrices = jnp.broadcast_to(jnp.eye(2) + prompt.y[0] ** 2, (*batch, 2, 2))
            zero = 0 * weight * (jax.vmap(factorise) if batch else factorise)(matrices).sum()
            return zero + jnp.full(1, max(1, jax.sharding.get_abstract_mesh().size))

        return jax.tree_util.Partial(count, 0.0)

    def train(model, key=first, **options):
        run = icl.pretrain(key, model, zeros, 1, 4, 1, 1, optimizer=optax.sgd(0), **options)
        return run.losses[0] ** 0.5

    def mapped(model):
        return jax.vmap(lambda key: train(model, key))(jax.random.split(first))[0]

    zeros, ours = icl.priors.Linear(1, variance=0), model(linalg.cholesky, (3,))
    single, batched = model(jnp.linalg.cholesky, ()), model(jnp.linalg.inv, (3,))
    assert [train(single), train(batched), mapped(single), mapped(ours)] == [4, 1, 1, 4]
    scores = (
        icl.evaluate(first, m, zeros, 4, 1, 1, devices=jax.devices()) for m in (ours, batched)
    )
    assert [each["risk"].mean for each in scores] == [16, 1]
    with pytest.raises(ValueError, match=r"can hang .* jax\.lax\.map"):
        train(batched, shard=True)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about a CPU")
def test_the_cores_give_the_results_of_one_device_and_leave_no_trace():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    main()
