"""The operations in plain torch: they run on any device, and the other kernels are checked against them.

`backend.py` has the small operations, and takes the others from `linear.py`, `attention.py`, `recurrent.py` and
`experts.py`.
"""
