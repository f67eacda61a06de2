"""How many tokens a model takes."""

from typing import Any, NamedTuple

from common.errors import StartupError

DEFAULT_CONTEXT = 2048  # of a model whose positions have no end
DECODER_LIMITS = "max_position_embeddings", "max_seq_len", "max_decoder_position_embeddings", "max_target_positions"
ENCODER_LIMITS = "max_position_embeddings", "max_encoder_position_embeddings", "max_source_positions"


class ContextLength(NamedTuple):
    total: int  # of a prompt and its output together
    prompt: int
    decoder: int  # in an encoder-decoder, of the output and the tokens that start it


def context_length(config: Any, max_total_tokens: int | None) -> ContextLength:
    """Work out a model's limits, within --max-total-tokens. An encoder and its decoder each have a context."""
    decoder = _decoder_context(config.get_text_config(decoder=True))
    if config.is_encoder_decoder:
        encoder = _least(getattr(config, "encoder", config), ENCODER_LIMITS)
        total = (encoder or DEFAULT_CONTEXT) + (decoder or DEFAULT_CONTEXT)
    else:
        encoder = decoder
        total = decoder or DEFAULT_CONTEXT

    is_limited = bool(encoder and decoder)
    if is_limited and max_total_tokens and max_total_tokens > total:
        raise StartupError(
            f"--max-total-tokens {max_total_tokens} is more than the model's context: use {total} or less"
        )
    if_unlimited = max_total_tokens or DEFAULT_CONTEXT
    return ContextLength(
        total=max_total_tokens or total, prompt=encoder or if_unlimited, decoder=decoder or if_unlimited
    )


def _decoder_context(config: Any) -> int | None:
    """Return the decoder's limit, as its rotary scaling extends it."""
    context = _least(config, DECODER_LIMITS)
    rotary = getattr(config, "rope_parameters", None) or {}
    rotary = rotary.get("full_attention") or rotary  # the layers with a window set no limit
    factor = rotary.get("factor")
    if not context or not factor:
        return context
    if rotary.get("rope_type") == "yarn":
        # As in vLLM. `max_position_embeddings` is the scaled length in DeepSeek's configs, but not in Qwen's.
        return int(rotary.get("original_max_position_embeddings", context) * factor)
    if rotary.get("rope_type") == "dynamic":
        return int(context * factor)
    return context


def _least(config: Any, names: tuple[str, ...]) -> int | None:
    """Return the smallest of the limits that a config has under these names, if it has any."""
    limits = (getattr(config, name, None) or 0 for name in names)
    return min((int(limit) for limit in limits if limit > 0), default=None)
