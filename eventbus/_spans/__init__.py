"""Span blocks and `@traced`."""
