"""Tiny random checkpoints, written by transformers."""

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

VOCAB_SIZE = 403
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'intruder' %}{{ raise_exception('unknown role') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CORPUS = (
    "Once upon a time there was a little mill by the river, and the miller ground the grain of every farmer. "
    "When winter came the wheel stood still, the children skated, and nobody thought about bread or money. "
    "Größe, naïve café, 日本語のテキスト, and a smile 😀 belong in any honest story about streaming text."
)
# No size is a multiple of the vector width.
SHAPES = {
    "llama": {
        "hidden_size": 60,
        "intermediate_size": 100,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": 8192,
    },
    "gpt2": {"n_embd": 60, "n_head": 3, "n_layer": 2, "n_positions": 512},
}


def byte_level_tokenizer():
    """It adds a BOS, and has many tokens that are only part of a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def byte_fallback_tokenizer():
    """As Llama 2's: a leading space is dropped, and what it has no token for is spelt in bytes."""
    words = ["<s>", "</s>", "▁", "▁once", "▁upon", "a", "b", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def save_tiny(
    folder, family="llama", dtype=torch.float32, seed=0, shard_size="1GB", template=TEMPLATE, markers=(), **overrides
):
    torch.manual_seed(seed)
    settings = (
        {"vocab_size": VOCAB_SIZE + len(markers), "bos_token_id": 0, "eos_token_id": 1} | SHAPES[family] | overrides
    )
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for parameter in model.parameters():  # norms and biases too, which start as ones and zeros
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken(marker, special=marker.startswith("[")) for marker in markers])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder


def oracle(model_id):
    return AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32).eval().requires_grad_(False)
