"""Records the calls of the `groq` SDK, which is built as OpenAI's is."""

from eventbus._support.patches import require
from eventbus.integrations._sdk import GROQ

__all__ = ["instrument", "uninstrument"]

require("groq", "groq", __name__)


instrument, uninstrument = GROQ.instrument, GROQ.uninstrument
