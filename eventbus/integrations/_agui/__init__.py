"""The parts of the AG-UI adapter."""
