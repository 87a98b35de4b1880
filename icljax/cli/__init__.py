"""The `icljax` command."""

import argparse
import codecs
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

import icljax as icl
from icljax import experiments
from icljax._core.paths import as_path
from icljax.cli import _demo, _errors

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code: 0, 1 if the job failed, 2 for bad input, or 130 after Ctrl-C."""
    _print_in_any_locale()
    options = _parser().parse_args(arguments)
    if options.traceback:
        _command(options)
        return 0
    try:
        with _errors.terse():
            _command(options)
    except Exception as error:
        return _errors.report(error)
    except KeyboardInterrupt:
        _errors.say("interrupted.")
        return 130
    return 0


def _print_in_any_locale() -> None:
    """A character that the terminal cannot show is spelt in ASCII."""

    def spelt(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        text = error.object[error.start : error.end].replace("±", "+/-").replace("–", "-")
        return text.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("icljax", spelt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="icljax")


def _command(options: argparse.Namespace) -> None:
    # `pretrain` finds the cores by itself, unless it has other processes' devices to use.
    if options.cores is not None or getattr(options, "distributed", False):
        icl.use_all_cores(options.cores)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "icljax").expanduser()
    if options.command == "demo":
        _keep_compilations(cache)
        _demo.run(options.out)
    elif options.command == "reproduce":
        _keep_compilations(cache)
        _reproduce(options)
    else:
        from icljax.cli import _train  # pydantic and optax are slow to import

        out = as_path(options.out or Path("runs", options.config.stem))
        if options.distributed:
            jax.distributed.initialize()
        # Only process 0 writes the cache, so it must be where every host can read it.
        _keep_compilations(out / "compilations" if options.distributed else cache)
        _train.run(options.config, out)


def _keep_compilations(folder: Path) -> None:
    """Turns on JAX's compilation cache, unless the user has chosen a folder for it already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(folder))


def _reproduce(options: argparse.Namespace) -> None:
    if options.list:
        for name in experiments.NAMES:
            print(f"{name:22}{experiments.module(name).__doc__}".splitlines()[0])
    elif options.name is None:
        raise ValueError("Name an experiment. icljax reproduce --list shows them.")
    else:
        out = options.out or Path("runs", f"{options.name}-{options.preset}")
        experiments.reproduce(options.name, options.preset, out, options.seed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("icljax", description=icl.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=icl.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, out: str, default: Path | None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        kind = str if name == "train" else _folder  # pathlib would spoil a URL
        sub.add_argument("--out", type=kind, default=default, metavar="DIR", help=out)
        sub.add_argument("--cores", type=int, help="CPU cores to train on (default: all)")
        sub.add_argument("--traceback", action="store_true", help="show errors and logs in full")
        return sub

    text = "pick a GP for sunspot counts in one forward pass, compare four solvers, and pretrain"
    command("demo", text, "where the figures go (default: runs/demo)", Path("runs/demo"))
    text = "run or resume the pretraining job that a TOML file describes"
    train = command(
        "train", text, "a folder or gs:// URL for the results (default: runs/CONFIG)", None
    )
    train.add_argument("config", type=Path, metavar="CONFIG.toml")
    train.add_argument("--distributed", action="store_true", help="join a multi-host job")
    text = "run one of the experiments that the docs report"
    reproduce = command("reproduce", text, "where the results go (default: runs/NAME-PRESET)", None)
    reproduce.add_argument("name", nargs="?", choices=experiments.NAMES, metavar="NAME")
    reproduce.add_argument("--list", action="store_true", help="describe the experiments")
    sizes = "seconds, minutes to two hours (the default), or the published scale"
    reproduce.add_argument("--preset", choices=experiments.PRESETS, default="cpu", help=sizes)
    reproduce.add_argument(
        "--seed", type=int, default=experiments.SEED, help="default: %(default)s"
    )
    return parser


def _folder(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL, and this command writes to a folder")
    return Path(text)
