"""No library under test may report to its makers, download anything, or find real credentials."""

import os
import tempfile

_LITELLM_TABLES = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES".split()
_CREDENTIALS = "OPENAI_API_KEY ANTHROPIC_API_KEY GOOGLE_API_KEY GEMINI_API_KEY HF_TOKEN LOGFIRE_TOKEN".split()
_CREDENTIALS += "MISTRAL_API_KEY MISTRAL_SA_TOKEN_PATH GROQ_API_KEY CO_API_KEY OLLAMA_API_KEY".split()


def go_offline():
    """Call before importing any of them."""
    for name in [*_CREDENTIALS, *(name for name in os.environ if name.startswith("AWS_"))]:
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
        CREWAI_DISABLE_TELEMETRY="true",
        CREWAI_DISABLE_TRACKING="true",
        CREWAI_DISABLE_VERSION_CHECK="true",
        CREWAI_TRACING_ENABLED="false",
        CREWAI_TESTING="true",  # or its first run collects a trace, and offers to upload it
        CREWAI_STORAGE_DIR=os.path.join(tempfile.gettempdir(), "eventbus-tests-crewai"),
        DSPY_CACHEDIR=os.path.join(tempfile.gettempdir(), "eventbus-tests-dspy"),  # not in the home folder
        MISTRAL_SDK_TELEMETRY="false",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="canary-key-id",
        AWS_SECRET_ACCESS_KEY="canary-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        # Each test names its own server. A client that is given none stays on loopback, at a port that cannot exist.
        AWS_ENDPOINT_URL="http://127.0.0.1:0",
    )
