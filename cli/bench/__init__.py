"""`tokenmill bench`: measures an engine alone, or any servers that speak OpenAI's completions."""
