"""No library under test may report to its makers, download anything, or find real credentials."""

import os

_LITELLM_TABLES = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES".split()
_CREDENTIALS = "OPENAI_API_KEY ANTHROPIC_API_KEY GOOGLE_API_KEY GEMINI_API_KEY HF_TOKEN LOGFIRE_TOKEN".split()


def go_offline():
    """Call before importing any of them."""
    for name in _CREDENTIALS:
        os.environ.pop(name, None)
    os.environ.update(
        {f"LITELLM_LOCAL_{table}": "True" for table in _LITELLM_TABLES},
        LITELLM_MODE="PRODUCTION",  # reads no .env file
        NO_PROXY="127.0.0.1,localhost",
        LANGSMITH_TRACING="false",
        LANGCHAIN_TRACING_V2="false",
        # A test that turns its tracing on must first replace the uploader, with `set_trace_processors`.
        OPENAI_AGENTS_DISABLE_TRACING="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        GOOGLE_GENAI_USE_VERTEXAI="false",
        LOGFIRE_SEND_TO_LOGFIRE="false",
        PYDANTIC_AI_NO_VERSION_CHECK="1",
        FASTMCP_CHECK_FOR_UPDATES="off",
        DO_NOT_TRACK="1",
    )
