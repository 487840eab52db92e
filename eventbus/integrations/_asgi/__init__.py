"""The parts of the ASGI middleware."""
