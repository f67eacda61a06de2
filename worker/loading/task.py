"""Refuses a model that was made for another task than generating text, which would otherwise seem to lack tensors."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from common.errors import StartupError

OTHER_TASKS = "Classification", "QuestionAnswering", "MultipleChoice", "EncoderModel"  # how their classes' names end


def check_generates_text(config: Any) -> None:
    if reason := _why_not(config):
        raise StartupError(
            f"this {config.model_type} model does not generate text, since {reason}: give --model-id one that does"
        )


def _why_not(config: Any) -> str | None:
    architecture = config.architectures[0] if config.architectures else ""
    if architecture.endswith(OTHER_TASKS):
        return f"it is a {architecture}"
    if config.is_encoder_decoder:
        return None

    # transformers has a causal class for BERT and its relatives too, for the rare one that was trained as a decoder.
    is_like_bert = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_like_bert and not getattr(config, "is_decoder", True):
        return "it is an encoder"

    is_base_model = architecture.endswith("Model") and architecture == MODEL_MAPPING_NAMES.get(config.model_type)
    if is_base_model and not getattr(config, "tie_word_embeddings", True):
        return f"a {architecture} has no LM head"
    return None
