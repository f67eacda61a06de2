"""Everything that the decoder needs to know about a model, as plain data.

`model.py` has the whole, `mixers.py` and `mlps.py` the two halves of a layer, and `names.py` the tensors' names.
"""
