"""Makes GPTQ checkpoints."""
