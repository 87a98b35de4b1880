import os
from pathlib import Path

import helpers
import jax
import numpy as np
import pytest
import safetensors.numpy

import icljax as icl
from icljax import storage
from icljax._core import registry

SAMPLES = Path(__file__).parents[1] / "samples"
MODELS = helpers.CONSTRUCTIONS | {
    "bins": lambda: helpers.standard(head=icl.heads.Bins([0, 1, 3], tails=False), loop=True),
    "gated": lambda: helpers.standard(gated=True, attention="kernel", fourier_features=2),
    "network": lambda: icl.construct.binned(
        icl.construct.learnable(helpers.CONSTRUCTIONS["gp-momentum"]()), [-2, 0, 1, 2], 6
    ),
    "untied": lambda: icl.untie(helpers.CONSTRUCTIONS["gd"]()),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_comes_back_whole(name):
    icl.save("folder/model", model := MODELS[name]())
    loaded = icl.load("folder/model")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    helpers.close(loaded, model, 0)


def mean_value(q, k, v, mask):
    return mask @ v / len(k)


def test_the_samples_hold_every_type_that_a_file_can():
    text = "".join(path.read_text("latin-1") for path in SAMPLES.glob("*.safetensors"))
    ours = [tag for tag, kind in registry.TYPES.items() if registry.is_ours(kind)]
    assert not [tag for tag in (*ours, "function") if f'type\\":\\"{tag}\\"' not in text]


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("model-v*.safetensors")), ids=lambda p: p.stem)
def test_released_files_predict_what_they_did(path):
    model = icl.load(path, functions=mean_value if "function" in path.name else None)
    out = icl.predict(model, icl.Prompt([[0, 1], [1, 0], [1, 1]], [1, -1, 0.5], [0.3, 0.6]))
    helpers.close(helpers.moments(out), np.loadtxt(path.with_suffix(".txt"), ndmin=2), 1e-4)


@pytest.mark.parametrize(
    "path", sorted(SAMPLES.glob("classes-*.safetensors")), ids=lambda p: p.stem
)
def test_stored_classifiers_give_the_probabilities_that_they_did(path):
    out = icl.predict(icl.load(path), icl.Prompt([[0, 1], [1, 0], [1, 1]], [1, 1, 0], [2, 2]))
    helpers.close(out.probabilities, np.loadtxt(path.with_suffix(".txt"), ndmin=2), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", helpers.LATENT)
def test_stored_latent_gps_predict_what_they_did(name):
    path = SAMPLES / f"latent-v1-{name}.safetensors"
    out = icl.predict(icl.load(path), icl.Prompt([[0, 1], [1, 0], [1, 1]], [1, 1, 0], [2, 2]))
    helpers.close(out.mean, np.loadtxt(path.with_suffix(".txt")), 1e-4)


def test_a_stored_range_flags_what_it_did():
    model = icl.load(SAMPLES / "model-v1-ranges.safetensors")
    prompt = icl.Prompt([[0, 1], [1, 0], [1, 1]], [1, -1, 0.5], [[0.3, 0.6], [0.3, 7.0]])
    assert icl.predict(model, prompt).ok.tolist() == [True, False]
    assert not icl.predict(model, prompt.replace(y=prompt.y + 9)).ok.any()


def test_a_released_token_model_gives_the_logits_that_it_did():
    model, logits = (
        icl.load(SAMPLES / "tokens-v1.safetensors"),
        np.loadtxt(SAMPLES / "tokens-v1.txt"),
    )
    helpers.close(model([2, 0, 1]), logits, 1e-4)
    transformer = icl.load(SAMPLES / "tokens-v1-transformer.safetensors")
    helpers.close(icl.predict(transformer, model.prompt([2, 0, 1])).logits[0], logits, 1e-4)


def test_float64_narrows_only_when_asked():
    with jax.enable_x64(True):
        icl.save("model", MODELS["gd"]())
        assert icl.load("model").tied["step_size"].dtype == np.float64
    with pytest.raises(ValueError, match="64-bit mode is off"):
        icl.load("model")
    assert icl.load("model", dtype="float32").tied["step_size"].dtype == np.float32


def test_an_attention_function_must_be_given_again():
    def mine(q, k, v, mask):
        return mask @ v

    icl.save("model", helpers.standard(attention=mine))
    for wrong in (None, icl.attention.linear):
        with pytest.raises(ValueError, match="attention function mine"):
            icl.load("model", functions=wrong)
    assert icl.load("model", functions=mine).blocks[0].attention[0].kind is mine


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-3], "truncated"),
        (lambda data: b"x,y\n1,2\n" * 9, "not a safetensors file"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "did not write it"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"9"'), "version 9.*Upgrade"),
    ],
)
def test_bad_files_are_named(spoil, message):
    icl.save(path := Path("model"), MODELS["gd"]())
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        icl.load(path)


def test_a_failed_save_keeps_the_old_file(monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    icl.save("model", old := MODELS["gd"]())
    monkeypatch.setattr(storage.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        icl.save("model", MODELS["newton_schulz"]())
    helpers.close(icl.load("model"), old, 0)
    assert os.listdir() == ["model"]


def test_two_functions_of_one_name_are_refused():
    model = helpers.standard(attention=lambda q, k, v, mask: mask @ v)
    other = helpers.standard(attention=lambda q, k, v, mask: -(mask @ v))
    with pytest.raises(ValueError, match="both called <lambda>"):
        icl.save("model", model.replace(blocks=model.blocks + other.blocks))
