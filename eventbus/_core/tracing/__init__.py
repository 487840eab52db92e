"""An event as a tracing dict, and back."""
