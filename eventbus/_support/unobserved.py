"""Warns when a limit guards a program whose model library nobody has instrumented."""

import sys

from eventbus._support.log import Once, warn
from eventbus._support.patches import is_any_on

_MODEL_LIBRARIES = (
    "openai anthropic langchain_core google.genai pydantic_ai litellm agents.run_internal smolagents wayflowcore dspy "
    "botocore groq mistralai cohere ollama"
).split()
is_first = Once()


def warn_if_unobserved(limit: object) -> None:
    if is_any_on() or "warned" in is_first:
        return
    if (library := next(filter(sys.modules.get, _MODEL_LIBRARIES), None)) and is_first("warned"):
        warn(
            "A %s is in use and %s is imported, but nothing is instrumented, so that library's calls are neither "
            "counted nor limited. Call eventbus.instrument(libraries='all'). This is logged once.",
            *(type(limit).__name__, library.removesuffix(".run_internal")),
        )
