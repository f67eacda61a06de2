"""What a tensor's name says, whichever class or wrapper saved it."""

import re

# torch.compile, DDP, FSDP and activation checkpointing each add a level to the names of what they wrap.
WRAPPERS = "_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
BACKBONES = re.compile(r"^((model|language_model|text_model|transformer|gpt_neox|backbone)\.)+")
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|embeddings|embed_in|shared)\.weight")
HEAD = "lm_head.weight"
PEFT_PREFIX = "base_model.model."
PEFT_LEVELS = "base_layer", "original_module", "modules_to_save"


def unwrapped(name: str) -> str:
    """Remove the levels that torch's wrappers have added to a name."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def without_peft(name: str) -> str:
    """Give the name that an adapter's tensor has in the base model."""
    parts = name.removeprefix(PEFT_PREFIX).split(".")
    return ".".join(part for part in parts if part not in PEFT_LEVELS)


def canonical(name: str) -> str:
    """Reduce a name to what is the same in every class and version of transformers that has the tensor."""
    name = BACKBONES.sub("", name)
    name = name.replace("vision_tower.vision_model.", "vision_tower.")
    return re.sub(r"^embed_out\b", "lm_head", name)


def is_head(name: str) -> bool:
    return canonical(name) == HEAD


def is_embedding(name: str) -> bool:
    return bool(EMBEDDING.fullmatch(name))
