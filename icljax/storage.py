"""Model files: one safetensors file, whose metadata holds the structure as JSON."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from icljax import _codec
from icljax._core import checks
from icljax._core.numerics import float_type
from icljax._core.paths import as_path, in_bucket, write_atomically
from icljax.model import Transformer
from icljax.symbols import TokenModel

__all__ = ["load", "pretrained", "save"]

FORMAT, VERSION = "icljax-model", 1
# The models that come with the package, and the range of context lengths that each was trained on.
SHIPPED = {
    "gp-d16": (64, 256),
    "fourier-d3": (15, 35),
    "besov-d1": (16, 256),
    "tabular-d16": (32, 200),
}


def save(path: str | os.PathLike, model: Transformer | TokenModel) -> None:
    """Writes a model to a file or a `gs://` URL. A failure raises, and leaves what was there.

    A class or a function of your own is stored by name alone. Define the class before loading, and
    pass the function to `load`.
    """
    import safetensors.numpy

    checks.instance(
        "model", model, Transformer | TokenModel, "a Transformer or a TokenModel, such as run.model"
    )
    tree, arrays = _codec.encode(model)
    if any(checks.known(array) is None for array in arrays.values()):
        raise ValueError("A model cannot be saved inside jit, vmap or grad.")
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    structure = json.dumps(tree, separators=(",", ":"))
    metadata = {"format": FORMAT, "version": str(VERSION), "structure": structure}
    metadata["sha256"] = digest(structure, tensors)
    write_atomically(as_path(path), safetensors.numpy.save(tensors, metadata))


def load(
    path: str | os.PathLike, *, dtype: DTypeLike | None = None, functions: _codec.Functions = None
) -> Any:  # noqa: ANN401 (the file decides: a Transformer or a TokenModel)
    """Reads a model that `save` wrote. Nothing in the file is executed.

    Args:
        path: The file, or its `gs://` URL.
        dtype: Converts the weights. By default they stay as they were saved.
        functions: Any functions of yours that it uses, for attention, as an activation or as its
            target: one, a list, or a dict by the names that they had. Without its target's
            function, a model loads with a warning, and has no error bound.
    """
    import safetensors

    path = as_path(path)
    if path.is_dir():
        raise ValueError(
            f"{path} is a folder, not a model file. For a training checkpoint, use "
            "icljax.train.load_checkpoint."
        )
    path.open("rb").close()  # for the usual errors about missing and unreadable files
    try:
        with _on_disk(path) as local, safetensors.safe_open(local, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error}).") from None
    if metadata.get("sha256") != digest(metadata.get("structure", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    if dtype is not None:
        tensors = {name: array.astype(float_type(dtype)) for name, array in tensors.items()}
    if any(array.dtype == np.float64 for array in tensors.values()) and not jax.enable_x64.value:
        raise ValueError(
            f"{path} holds float64 weights, but JAX's 64-bit mode is off. Call jax.config.update("
            "'jax_enable_x64', True) first, or pass dtype='float32' to round them."
        )
    arrays = {name: jnp.asarray(array) for name, array in tensors.items()}
    return _codec.decode(json.loads(metadata["structure"]), arrays, functions)


def pretrained(name: str, *, dtype: DTypeLike | None = None) -> Transformer:
    """A model that comes with the package.

    "gp-d16" is a 32-layer solver for the GP with an RBF kernel of lengthscale 0.8 and amplitude 1
    and noise 0.2, at x ~ N(0, I/16) in 16 dimensions. It was trained on 64 to 256 points.

    "fourier-d3" is a standard linear-attention model for `priors.Fourier()`, trained on 15 to 35
    points. It predicts a mean.

    "besov-d1" is a standard softmax model for the equal mixture of `priors.Besov(1, 1.0, α, 9)`
    over α = 0.5, 1, 2 and 3, trained on 16 to 256 points. It predicts a mean.

    "tabular-d16" is a standard softmax model for `priors.Tabular()`, trained on 32 to 200 rows. It
    predicts one of 10 classes from 16 standardised columns, of which any may be 0. On a real table,
    run it through `icljax.sklearn.PretrainedClassifier`.

    The three standard models flag as `out_of_range` a prompt unlike any that their priors draw, as
    a model that you train does.

    >>> icl.pretrained("gp-d16").depth
    32
    """
    checks.one_of("name", name, SHIPPED)
    return load(Path(__file__).parent / "weights" / f"{name}.safetensors", dtype=dtype)


@contextlib.contextmanager
def _on_disk(path: Path) -> Iterator[Path]:
    """Copies a file out of its bucket, because safetensors reads metadata only from a disk."""
    if not in_bucket(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, path.name)).write_bytes(path.read_bytes())
        yield copy


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is a safetensors file, but icljax.save did not write it.")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this icljax reads up to {VERSION}. "
            "Upgrade icljax."
        )


def digest(structure: str, tensors: dict[str, np.ndarray]) -> str:
    """The SHA-256 of some text, and of the arrays' names, types, shapes and values."""
    total = hashlib.sha256(structure.encode())
    for name, array in sorted(tensors.items()):
        total.update(f"{name}:{array.dtype}:{list(array.shape)}".encode())
        total.update(array.ravel().view(np.uint8).data)
    return total.hexdigest()
