"""The parts of the smolagents adapter."""
