"""The parts of the LiteLLM adapter."""
