"""The kinds of residual branch. Each class says which weights a shard has, and how the kernels compute with them.

`block.py` builds a layer from them. The mixers are in `attention.py`, `latent_attention.py` and `recurrent.py`, and
the others in `mlp.py`, `experts.py` and `per_layer_embedding.py`.
"""
