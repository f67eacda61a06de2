"""From logits to a token, for all sequences of a step at once.

`sampler.py` applies `logits_processors.py` and `filters.py`, and draws. On a GPU a fused kernel filters and draws, once
`kernel_check.py` has tried it. `token_mask.py` says which tokens a sequence may write, by its job's `token_rules.py`
and its `grammar.py`, whose masks are made on `mask_threads.py`. Of the engine, this package imports only the
detokenizer's vocabulary.
"""
