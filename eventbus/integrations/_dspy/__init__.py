"""The parts of the DSPy adapter."""
