"""Tiny random checkpoints, written by transformers."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
FLAN_T5 = "google/flan-t5-small"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

VOCAB_SIZE = 403
LEARNED_BUFFERS = "e_score_correction_bias", "expert_bias", "layer_scalar"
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
SHAPE = {"hidden_size": 60, "num_attention_heads": 6, "num_hidden_layers": 2}
USUAL = SHAPE | {"intermediate_size": 100, "num_key_value_heads": 2, "max_position_embeddings": 8192}
SEQ2SEQ = {"decoder_start_token_id": 0, "pad_token_id": 0}
T5 = SEQ2SEQ | {"d_model": 60, "d_kv": 10, "d_ff": 50, "num_layers": 2, "num_heads": 3}
BART = SEQ2SEQ | {"d_model": 60, "max_position_embeddings": 512}
for side in "encoder", "decoder":
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 3, f"{side}_ffn_dim": 50}
SHAPES = {
    "gpt2": {"n_embd": 60, "n_head": 3, "n_layer": 2, "n_positions": 512},
    "gptj": SHAPE | {"rotary_dim": 4},
    "gpt_neo": {"hidden_size": 60, "num_heads": 3, "num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "opt": SHAPE | {"ffn_dim": 50, "word_embed_proj_dim": 60},
    "mamba": {"hidden_size": 60, "num_hidden_layers": 2},
    "dbrx": {"d_model": 60, "n_heads": 6, "n_layers": 2},
    **dict.fromkeys(["gpt_bigcode", "bloom", "mpt", "falcon"], SHAPE),
    **dict.fromkeys(["t5", "mt5"], T5),
    **dict.fromkeys(["bart", "marian", "m2m_100"], BART),
}


def byte_level_tokenizer():
    """Train a tokenizer that adds a BOS, and has many tokens that are only part of a character."""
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
    """Build a tokenizer like Llama 2's, which drops a leading space and spells unknown characters in bytes."""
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
    settings = {"vocab_size": VOCAB_SIZE + len(markers), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(family, **copy.deepcopy(settings | SHAPES.get(family, USUAL) | overrides))
    disturbed(_auto(config).from_config(config)).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken(marker, special=marker.startswith("[")) for marker in markers])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder


def disturbed(model):
    """Add noise to every parameter, including norms and biases, which start as ones and zeros."""
    learned_buffers = [buffer for name, buffer in model.named_buffers() if name.endswith(LEARNED_BUFFERS)]
    with torch.no_grad():
        for parameter in [*model.parameters(), *learned_buffers]:
            parameter.add_(torch.randn_like(parameter) * 0.15)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # or a recurrent state would be forgotten within a few tokens
                parameter.sub_(4)
    return model


def oracle(model_id):
    """Load transformers' model in float32, with eager attention, since the fused one has no softcap."""
    auto = _auto(AutoConfig.from_pretrained(model_id))
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return auto.from_pretrained(model_id, **options).eval().requires_grad_(False)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def _auto(config):
    if hasattr(config, "vision_config"):
        return AutoModelForImageTextToText
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
