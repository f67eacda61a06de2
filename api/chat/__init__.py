"""From messages and tools to a prompt and a grammar, and from the text that follows back to a message."""
