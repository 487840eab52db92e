"""A small tool-calling loop: the worked example of a producer."""
