"""Model calls as HTTP requests and replies, whichever client sends them."""
