"""The parts of the WSGI middleware."""
