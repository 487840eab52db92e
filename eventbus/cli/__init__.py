"""The `eventbus` command."""

from eventbus.cli._main import main

__all__ = ["main"]
