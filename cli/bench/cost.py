"""Counts the least work that a step of a model needs. Counting too little only lowers a share of the limit."""

import math
from typing import NamedTuple

from worker.kernels.cpu.packing import PackedWeight
from worker.kernels.operands import Linear
from worker.models.cache import CacheCost
from worker.models.decoder import Decoder
from worker.models.spec.mixers import LinearAttentionSpec


class Cost(NamedTuple):
    num_bytes: float  # read from memory
    float_ops: float
    integer_ops: float


class _Product(NamedTuple):
    """A linear layer as one step uses it."""

    linear: Linear
    num_weights: int  # that each token is multiplied by
    num_tokens: int  # of each sequence
    share_read: float = 1.0  # of its weights


def step_cost(model: Decoder, num_sequences: int, start: int, num_tokens: int) -> Cost:
    """Count what it takes for each sequence to go from `start` cached tokens through `num_tokens` more, to logits."""
    num_bytes, float_ops = _mixing_cost(model, start, num_tokens)
    num_bytes *= num_sequences
    float_ops *= num_sequences
    integer_ops = 0
    for product in _products(model, num_tokens):
        num_bytes += product.share_read * product.linear.weight.nbytes
        num_ops = 2 * num_sequences * product.num_tokens * product.num_weights
        if isinstance(product.linear.weight, PackedWeight):
            integer_ops += num_ops
        else:
            float_ops += num_ops
    return Cost(num_bytes, float_ops, integer_ops)


def _mixing_cost(model: Decoder, start: int, num_tokens: int) -> tuple[float, float]:
    """Return the bytes of caches and states that one sequence reads, and the operations that it does on them."""
    kernels = model.kernels
    end = start + num_tokens
    num_bytes: float = CacheCost.of(model.parameters.caches).state if start else 0
    num_ops = 0
    for layer in model.spec.attention_layers:
        heads = layer.heads
        reach = heads.window or end
        page_bytes = math.prod(kernels.page_shape(heads)) * kernels.cache_dtype.itemsize
        num_bytes += min(start, reach - 1) * page_bytes / kernels.page_size
        num_scores = sum(min(position + 1, reach) for position in range(start, end))
        num_ops += 2 * num_scores * heads.num_query_heads * (heads.size + heads.value_size)
    for mixer in model.spec.mixers:
        if isinstance(mixer, LinearAttentionSpec):  # an update of the state, and a product with it
            num_ops += 4 * num_tokens * mixer.num_heads * mixer.key_size * mixer.value_size
    return num_bytes, num_ops


def _products(model: Decoder, num_tokens: int) -> list[_Product]:
    spec = model.spec
    assert model.parameters.head
    products = [_Product(model.parameters.head, spec.vocab_size * spec.hidden_size, num_tokens=1)]
    last_mixer = max(index for index, mixer in enumerate(spec.mixers) if mixer)
    for index, layer in enumerate(model.parameters.layers):
        for position, projection in enumerate(layer.projections):
            # After the last mixer's first projection, the decoder may go on with only the token that needs logits.
            num_kept = num_tokens if (index, position) <= (last_mixer, 0) else 1
            num_weights = sum(math.prod(piece.shape) for piece in projection.pieces)
            # At best, every token chooses the same experts.
            share_read = projection.top_k / projection.linear.num_members if projection.top_k else 1.0
            products.append(_Product(projection.linear, round(num_weights * share_read), num_kept, share_read))
    return products
