"""Frozen values whose annotations drive their checks, their repr and their tracing keys."""
