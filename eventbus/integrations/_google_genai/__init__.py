"""The parts of the google-genai adapter."""
