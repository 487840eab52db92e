"""Records the calls of the `anthropic` SDK."""

from eventbus._support.patches import require
from eventbus.integrations._sdk import ANTHROPIC

__all__ = ["instrument", "uninstrument"]

require("anthropic", "anthropic", __name__)
instrument, uninstrument = ANTHROPIC.instrument, ANTHROPIC.uninstrument
