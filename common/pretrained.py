"""A checkpoint's config and tokenizer, as transformers reads them."""

from typing import Any

from transformers import AutoConfig, AutoTokenizer

from common.checkpoint import Checkpoint, reading
from common.errors import StartupError


def load_config(checkpoint: Checkpoint) -> Any:
    with reading(f"the config.json of {checkpoint.model_id}"):
        return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with reading(f"the tokenizer of {checkpoint.model_id}"):
        tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        # A tokenizer saved after training may still cut and pad.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # given no files, transformers makes an empty one
        raise StartupError(f"{checkpoint.model_id} has no tokenizer: put its tokenizer.json beside the weights")
    return tokenizer


def max_total_tokens(config: Any, wanted: int | None) -> int:
    context = getattr(config, "max_position_embeddings", None)
    if context is None and wanted is None:
        raise StartupError("the model's config gives no context length: set --max-total-tokens")
    if context and wanted and wanted > context:
        raise StartupError(f"--max-total-tokens {wanted} is more than the model's context: use {context} or less")
    return int(wanted or context or 0)
