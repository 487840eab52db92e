"""The queues behind async listeners and streams."""
