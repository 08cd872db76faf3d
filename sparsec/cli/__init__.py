"""The `sparsec` command. Each command imports what it needs when it runs, so that `--help` and `run` start quickly."""

from sparsec.cli.app import main

__all__ = ["main"]
