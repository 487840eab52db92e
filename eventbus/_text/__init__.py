"""Terminal text, and an event in a few words."""
