"""A small training job, which tests run in their own process and in others.

python job.py DIRECTORY [--devices N] [--signal NAME] [--process I --port P [--gradients]]
"""

import argparse
import gc
import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import icljax as icl

STEPS = 24


def arguments():
    """The optimiser is linear in the gradient, so a wrong factor cannot hide, as in Adam."""
    model = icl.init(jax.random.key(1), 2, width=32, depth=1, heads=2)
    return {
        "key": jax.random.key(0),
        "model": model.replace(embedding=model.embedding.replace(calibrated=jnp.ones(()))),
        "prior": icl.priors.Linear(2, noise=0.1),
        "batch_size": 6,
        "context": (2, 8),
        "queries": 2,
        "optimizer": optax.sgd(0.01, momentum=0.5),
    }


def small():
    """For the tests of signals and saving. It compiles at once, and its one matrix can be split."""

    def model(weights, prompt):
        return prompt.query @ weights.reshape(2, -1).sum(axis=1) / 16

    return {
        "key": jax.random.key(0),
        "model": jax.tree_util.Partial(model, np.random.default_rng(0).normal(size=(32, 32))),
        "prior": icl.priors.Linear(2, noise=0.1),
        "context": 1,
        "optimizer": optax.sgd(0.01, momentum=0.5),
    }


def gradient(**options):
    """Of one batch, read from a step of gradient descent."""
    given = arguments() | {"optimizer": optax.sgd(1.0)} | options
    after = icl.pretrain(steps=1, **given).model
    embedding = after.embedding.replace(ranges=given["model"].embedding.ranges)  # no weight
    return flat(given["model"]) - flat(after.replace(embedding=embedding))


def fed(share=slice(None)):
    """A fresh model after two steps on a batch from the host, or on this process's share of it."""
    x = np.random.default_rng(0).normal(3, 2, size=(8, 6, 2))[share]
    batch = x[:, :4], x[:, :4].sum(2), x[:, 4:], x[:, 4:].sum(2)
    model = icl.init(jax.random.key(1), 2, width=4, depth=1, heads=1)
    return flat(icl.pretrain(jax.random.key(0), model, [batch], 2, optimizer=optax.sgd(0.1)).model)


def flat(model):
    return np.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(model)])


def launch(directory, *flags):
    """Every job keeps its compiled programs in one folder, so that most have none to compile."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": f"{jax.config.jax_compilation_cache_dir}-jobs",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS": "false",
    }
    command = [sys.executable, __file__, str(directory), *map(str, flags)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def preempted(options):
    """Process 1 gets SIGTERM before `pretrain` starts, or at step 7 of a run that saves nothing."""

    def signal_at(step, wanted):
        if options.process == 1 and step == wanted:
            os.kill(os.getpid(), signal.SIGTERM)

    def callback(record, model):
        print(record["step"], flush=True)
        signal_at(record["step"], 7)

    signal_at(options.preempt, "early")
    folder = options.directory if options.preempt == "early" else None
    icl.pretrain(steps=STEPS, checkpoint_dir=folder, log_every=1, callback=callback, **small())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("--signal")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--preempt", choices=("early", "unsaved"))
    for name in ("--devices", "--process", "--port", "--steps"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    gc.set_threshold(100_000)  # as in conftest.py
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    icl.use_all_cores(options.devices or 1)
    if options.port:
        address = f"127.0.0.1:{options.port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=options.process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        if options.preempt:
            return preempted(options)
    if options.gradients:
        np.save(f"gradient-{options.process}.npy", gradient(shard=True))
        np.save(
            f"fed-{options.process}.npy", fed(slice(4 * options.process, 4 * options.process + 4))
        )

    def callback(record, model):
        print(record["step"], flush=True)
        if options.signal and record["step"] == 7:
            os.kill(os.getpid(), getattr(signal, options.signal))

    run = icl.pretrain(
        steps=options.steps or STEPS,
        checkpoint_dir=options.directory,
        checkpoint_every=1000 if options.signal else 5 if options.port else 1,
        evaluate_every=5 if options.port else None,
        log=f"{options.directory}/log.jsonl",
        log_every=1,
        callback=callback,
        shard=True,
        **small(),
    )
    np.save(f"weights-{options.process or 0}.npy", flat(run.model))


if __name__ == "__main__":
    main()
