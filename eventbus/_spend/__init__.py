"""Prices, totals and limits."""
