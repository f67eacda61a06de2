"""Cohere's reranking, which Jina and vLLM have too."""
