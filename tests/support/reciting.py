"""Checkpoints whose weights are set so that they say given texts, which takes a turn through every real part."""

import json
from itertools import pairwise

import torch
from tokenizers import AddedToken
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from tests.support.templates import end_ids, tokenizer_of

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


THOUGHT = "I should look."
PREAMBLE = "Let me see."
ANSWER = "It is done, at last."
AGENT_CONTEXT = 2**17
AGENT_S_CALLS = {
    "weather": {"city": "Oslo"},
    "maps__route": {"to": "Oslo"},
    "patch": {"input": 'a "b"\n'},
    "exec_command": {"cmd": "echo mill-$((6*7))"},
    "Bash": {"command": "echo mill-$((6*7))"},
}
NEXT_STEP = (
    "{% if add_generation_prompt %}"
    "{{ '<|call|>' if tools and 'tool' not in messages | map(attribute='role') | list else '<|answer|>' }}{% endif %}"
)


def save_agent(folder):
    """Save a model with Qwen3's template that thinks and calls the tool that it has, and after a result, answers.

    Its layer adds nothing, so each token depends only on the one before. Each step of its script is a token of its
    own, and the template ends a prompt with the first. Where several calls may follow, the grammar chooses.
    """
    scripts = [["<|answer|>", ANSWER[:6], ANSWER[6:11], ANSWER[11:], "<|im_end|>"]]
    for name, arguments in AGENT_S_CALLS.items():
        text = json.dumps({"name": name, "arguments": arguments})
        middle = len(text) - 6
        opening = ["<|call|>", "<think>", f"\n{THOUGHT}\n", "</think>", f"\n\n{PREAMBLE}\n", "<tool_call>"]
        scripts.append([*opening, f"\n{text[:middle]}", f"{text[middle:]}\n", "</tool_call>", "<|im_end|>"])
    steps = list(dict.fromkeys(step for script in scripts for step in script))
    tokenizer = tokenizer_of("qwen3")
    tokenizer.add_tokens([AddedToken(step, normalized=False) for step in steps if step not in tokenizer.get_vocab()])
    tokenizer.chat_template += NEXT_STEP

    shape = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), head_dim=16, max_position_embeddings=AGENT_CONTEXT, **shape)
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, end_ids(tokenizer)
    model = LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.model.norm.weight.fill_(1)
    id_of = tokenizer.convert_tokens_to_ids
    for script in scripts:
        for step, following in pairwise(script):
            model.model.embed_tokens.weight[id_of(step), steps.index(step)] = 1
            model.lm_head.weight[id_of(following), steps.index(step)] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
