"""A checkpoint whose weights are set so that it says given texts, which takes a turn through every real part."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support.templates import end_ids

CONTEXT = 8192


def save_reciter(folder, tokenizer, turns):
    """Save a model that writes each text of `turns` after a prompt with that many tokens, and else only ends.

    Its layers add nothing, and each position's embedding is that of the token that comes next.
    """
    size = len(tokenizer)
    config = GPT2Config(vocab_size=size, n_embd=512, n_head=4, n_layer=1, n_inner=8, n_positions=CONTEXT)
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, end_ids(tokenizer)
    model = GPT2LMHeadModel(config).requires_grad_(False)
    following = torch.full([CONTEXT], tokenizer.eos_token_id)
    for prompt_length, text in turns.items():
        ids = tokenizer.encode(text, add_special_tokens=False)
        following[prompt_length - 1 :][: len(ids)] = torch.tensor(ids)
    for parameter in model.parameters():
        parameter.zero_()
    one_hot = torch.eye(size, config.n_embd)
    model.transformer.wte.weight.copy_(one_hot)
    model.transformer.wpe.weight.copy_(one_hot[following] * 100)
    model.transformer.ln_f.weight.fill_(2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
