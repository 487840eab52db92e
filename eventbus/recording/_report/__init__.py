"""The span tree, summaries, queries and the HTML page."""
