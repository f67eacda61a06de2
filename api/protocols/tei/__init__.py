"""The protocol of Text Embeddings Inference (TEI): `request.py` has its four bodies, and `reply.py` their replies."""
