"""Anthropic's Messages API. It imports the shared modules of `protocols`, and no other protocol."""
