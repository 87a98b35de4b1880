"""`python -m icljax` is the `icljax` command."""

from icljax.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
