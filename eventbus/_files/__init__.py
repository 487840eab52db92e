"""Recordings as bytes and lines."""
