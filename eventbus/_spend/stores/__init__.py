"""Where quotas keep their spend."""
