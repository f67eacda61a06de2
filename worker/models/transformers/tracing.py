"""Traces one short forward pass, to learn each attention layer's heads and mask from the model's own code.

A probe of a few tokens cannot see a window of thousands, or a scale that changes with the length. So the trace
refuses whatever it does not recognize.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from common.errors import first_line
from worker.kernels.operands import AttentionConfig
from worker.models.transformers import probes
from worker.models.transformers.calls import CausalLMCaller

TRACED = "tokenmill_traced"  # the name of the attention implementation
STEADY_ROPE_TYPES = "default", "linear", "llama3", "yarn", "proportional"  # their frequencies ignore the length
# These do not change the result. The mask says what `sliding_window` does, and it is the mask that transformers obeys.
IGNORED_OPTIONS = "position_ids", "use_cache", "sliding_window"


class NotPageable(Exception):
    """The model cannot run on paged attention. The message says why, as a clause that follows "since"."""


class _Mask(NamedTuple):
    """Stands in for an attention mask. It is no tensor, so a model that edits its mask fails the trace."""

    is_visible: Callable[..., Tensor]  # of a batch index, a head, a query's position and a key's position
    window: int


class _EmptyCache(DynamicCache):
    """A cache that tells its length only to the masks. A step has many sequences, and so no one length."""

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        raise NotPageable("it takes positions from the length of its cache")

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return 0


def trace_attention(calls: CausalLMCaller, context: int) -> list[AttentionConfig]:
    """Describe each call of attention in a forward pass, in order, or raise NotPageable."""
    module = calls.module
    _check_rope(module)
    layers: list[AttentionConfig] = []

    def record(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> None:
        if key.shape != value.shape:
            raise NotPageable("its keys and values differ in size")
        layers.append(_describe(query, key, mask, options, context))

    tokens = torch.tensor([probes.probe_sequence(probes.LONG).tokens], device=module.device)
    positions = torch.arange(probes.LONG, device=module.device)[None]
    try:
        cache = _EmptyCache(config=module.config)
        _check_cache(cache)
        with attention_implementation(module, TRACED), torch.no_grad():
            module(input_ids=tokens, position_ids=positions, use_cache=True, record=record, **{calls.cache_name: cache})
    except NotPageable:
        raise
    except Exception as error:  # the model may be anyone's code
        raise NotPageable(f"its attention cannot be replaced ({first_line(error)})") from error
    if not layers:
        raise NotPageable("it does not use transformers' attention interface")
    return layers


@contextmanager
def attention_implementation(module: Any, name: str) -> Iterator[None]:
    """Have the module call the attention function that is registered under this name, for the length of the block."""
    before = module.config._attn_implementation
    module.config._attn_implementation = name
    try:
        yield
    finally:
        module.config._attn_implementation = before


def _check_rope(module: Any) -> None:
    for part in module.modules():
        rope_type = getattr(part, "rope_type", "default")
        for name in rope_type.values() if isinstance(rope_type, dict) else [rope_type]:
            if name not in STEADY_ROPE_TYPES:
                raise NotPageable(f"its {name} RoPE may depend on a sequence's length")


def _check_cache(cache: DynamicCache) -> None:
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise NotPageable(f"it caches more than keys and values, in a {type(layer).__name__}")


def _describe(query: Tensor, key: Tensor, mask: Any, options: dict[str, Any], context: int) -> AttentionConfig:
    """Turn the arguments of one call of attention into the kernels' options."""
    if not isinstance(mask, _Mask):
        raise NotPageable("it makes its own attention mask")
    _, num_query_heads, _, size = query.shape
    scale = options.pop("scaling", None)
    heads = AttentionConfig(
        num_query_heads,
        num_kv_heads=key.shape[1],
        size=size,
        scale=size**-0.5 if scale is None else float(scale),
        window=mask.window,
        is_chunked=_is_chunked(mask, context, query.device),
        softcap=options.pop("softcap", None) or 0.0,
        sinks=options.pop("s_aux", None),
    )
    for name, value in options.items():
        is_off = value is None or (isinstance(value, int | float) and value == 0 and name != "is_causal")
        if not is_off and name not in IGNORED_OPTIONS:
            raise NotPageable(f"its attention takes `{name}`")
    return heads.to(query.device)


def _is_chunked(mask: _Mask, context: int, device: torch.device) -> bool:
    """Tell chunked attention from full or sliding-window attention, and refuse any other mask.

    The mask is evaluated over the whole context, for queries at the edges of the window and at the last position.
    """
    window = mask.window or context
    edges = [0, 1, window - 1, window, window + 1, 2 * window, context - 1]
    queries = torch.tensor(edges, device=device).clamp(max=context - 1)[:, None]
    keys = torch.arange(context, device=device)
    first = keys[0]
    visible = mask.is_visible(first, first, queries, keys)
    causal = keys <= queries
    if torch.equal(visible, causal & (keys > queries - window)):
        return False
    if torch.equal(visible, causal & (keys // window == queries // window)):
        return True
    raise NotPageable("its attention mask is not causal, sliding or chunked")


def _traced_mask(mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    if use_vmap:  # transformers sets this when a model adds a rule of its own
        raise NotPageable("it makes its own attention mask")
    return _Mask(mask_function, local_size or 0)


def _traced_attention(
    _: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, record: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if record is None:
        raise NotPageable("its layers do not pass arguments on to attention")
    record(query, key, value, attention_mask, options)
    return query.transpose(1, 2).contiguous(), None  # only the shape matters


AttentionInterface.register(TRACED, _traced_attention)
AttentionMaskInterface.register(TRACED, _traced_mask)
