import errno
import json
import random
import shutil
from pathlib import Path

import helpers
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import icljax as icl
from icljax.train._checkpoint import _checksum, _stored

SAMPLE = Path(__file__).parents[1] / "samples/checkpoint-v3"
# When one array cannot be read, Orbax closes its loop while the others are still on their way.
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Event loop is closed")


def train(steps=20, **changes):
    given = {"optimizer": optax.adam(1e-2), "checkpoint_dir": "run", "devices": jax.devices()[:1]}
    model, prior = icl.construct.least_squares(2, 2), icl.priors.Linear(2, 0.1)
    return icl.pretrain(helpers.KEY, model, prior, steps, 4, 8, **given | changes)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


@pytest.fixture
def step():
    return Path(shutil.copytree(SAMPLE, "run"), "step_10")


def test_the_sample_resumes(step):
    helpers.close(train(10, callback=pytest.fail).model, icl.train.load_checkpoint("run"), 0)


@pytest.mark.parametrize("name", ["params.tied.step_size", "optimizer.0.nu.tied.ridge", "losses"])
def test_one_changed_bit_of_any_array_is_named(name, step):
    """Orbax writes the change, so that only icljax's checksum can see it."""
    _, arrays = _stored.read(step.resolve())
    old = arrays[name]
    arrays[name] = np.frombuffer(flipped(old.tobytes(), 0), old.dtype).reshape(old.shape)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save((step / "state").resolve(), arrays, force=True)
    with pytest.raises(ValueError, match=f"step_10 is damaged.*{name} does not match"):
        icl.train.load_checkpoint("run")


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "int32", "float64", "complex64"])
def test_a_checksum_is_the_same_in_any_layout_and_sees_two_entries_swapped(dtype, x64):
    array = np.asarray(jax.numpy.asarray(np.arange(48).reshape(6, 8) * 1.7, dtype))
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "a"), jax.P(None, "a"))
    swapped = array[:, [1, 0, *range(2, 8)]]
    sums = [_checksum.of_array(a) for a in (array, jax.device_put(array, split), swapped)]
    assert sums[0] == sums[1] != sums[2]


def test_no_bit_of_the_version_or_of_a_checksums_key_turns_verification_off(step):
    data = (path := step / "run/metadata").read_bytes()
    spoilt = [data.replace(b'"version": 3', b'"version": 1')]
    for text in (b'"version": 3', b'"sha256"', b'"arrays"', b'"batch_size": 4'):
        at = data.index(text)
        spoilt += [flipped(data, bit) for bit in range(8 * at, 8 * (at + len(text)))]
    spoilt += [spoilt[0].replace(b'"sha256"', b'"sha257"')]
    for wrong in spoilt:
        path.write_bytes(wrong)
        with pytest.raises(ValueError, match=r"step_10 .*damaged"):
            icl.train.load_checkpoint("run")


def test_flipped_cut_and_missing_files_are_refused_or_change_nothing(step):
    step, rng, refused = step.resolve(), random.Random(0), 0
    run, arrays = _stored.read(step)
    for name, data in sorted(contents(step).items()):
        flips = [flipped(data, rng.randrange(8 * len(data))) for _ in range(8 * bool(data))]
        for wrong in (None, data[: len(data) // 2], *flips):
            (step / name).unlink() if wrong is None else (step / name).write_bytes(wrong)
            try:
                found = _stored.read(step)
            except ValueError as error:
                refused += "step_10" in str(error)
            else:
                assert json.dumps(found[0]) == json.dumps(run)
                helpers.close(found[1], arrays, 0)
        (step / name).write_bytes(data)
    assert refused >= 12


def test_a_run_resumes_from_the_checkpoint_before_and_keeps_the_damaged_one(step):
    whole = train(log="log")
    shutil.rmtree("run/step_20/state/d")
    damaged = contents("run/step_20")
    with pytest.raises(ValueError, match=r"step_20 is damaged.*before it is .*step_10"):
        icl.train.load_checkpoint("run")
    with pytest.warns(RuntimeWarning, match="step_20 is damaged.*Resuming from step_10"):
        helpers.close(train(log="log"), whole, 0)
    assert contents("run/damaged_1_step_20") == damaged
    helpers.close(icl.train.load_checkpoint("run"), whole.model, 0)
    assert len(Path("log").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError("reset by peer"),
        OSError(errno.EIO, "Input/output error"),
        ValueError("UNAVAILABLE: Error reading from the bucket: 503"),
        type("HttpError", (Exception,), {})("429"),
    ],
)
def test_a_failure_to_read_is_not_damage(error, step, monkeypatch):
    def fail(*_, **__):
        raise Exception("Orbax wraps it") from error

    before = contents(step)
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", fail)
    with pytest.raises(OSError, match=r"Could not read .*step_10.*try again"):
        icl.train.load_checkpoint("run")
    assert contents(step) == before


def test_with_no_sound_checkpoint_nothing_is_touched(step):
    (step / "run/metadata").unlink()
    before = contents(step)
    with pytest.raises(ValueError, match=r"step_10 is damaged.*No checkpoint is sound"):
        train()
    assert contents(step) == before


def test_a_renamed_checkpoint_does_not_resume(step):
    step.rename("run/step_15")
    with pytest.raises(ValueError, match="step_15 does not hold this run's arrays: losses"):
        train()


@pytest.mark.slow
def test_keys_and_bfloat16_in_an_optimisers_state_resume():
    noise = optax.add_noise(0.01, 0.5, key=helpers.KEY)
    optimizer = optax.chain(noise, optax.adam(1e-2, mu_dtype="bfloat16"))
    train(10, optimizer=optimizer)
    helpers.close(train(optimizer=optimizer), train(optimizer=optimizer, checkpoint_dir=None), 0)
