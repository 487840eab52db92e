"""The parts of the WayFlow adapter."""
