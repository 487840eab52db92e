"""The two sides of an MCP tool call, for both the 1.x and the 2.x line of the `mcp` package."""
