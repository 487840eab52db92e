"""Live event streams, and stopping a run."""
