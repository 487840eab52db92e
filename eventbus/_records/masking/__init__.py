"""Policies, redaction and JSON-safe values. Knows nothing of events."""
