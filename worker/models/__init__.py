"""The models: one decoder for most families, and a back end on transformers' modules for the rest.

`decoder.py` is the forward pass, over the residual blocks of `layers/`. `families/` describes a model to it as a
`ModelSpec` (`spec/`), and `parameters.py` loads its weights. The engine sees both back ends through `interface.py`.

This package may import `worker.kernels`, `worker.weights` and `common`.
"""
