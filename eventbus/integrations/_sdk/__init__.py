"""What the OpenAI and Anthropic adapters share. Both SDKs come from one generator, so they have the same seams."""
