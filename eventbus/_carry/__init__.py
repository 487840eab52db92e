"""Carrying the listeners and the current span to work that runs elsewhere or later."""
