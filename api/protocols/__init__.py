"""The wire formats. Each translates a body into an input for `prompts`, and words a job's tokens as its reply.

A protocol never touches a template or a tokenizer. The protocols' folders import the shared modules beside them, and
never each other. Only `stored.py` and `endpoints.py` import several. They may import `prompts`, `outputs` and below.
"""
