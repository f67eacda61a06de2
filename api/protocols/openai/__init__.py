"""OpenAI's completions, chat and responses. It imports the shared modules of `protocols`, and no other protocol."""
