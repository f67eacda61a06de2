"""Loads the layers that a pooled vector goes through. They are small, so they stay on the CPU in float32."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from common.checkpoints.pooling import Classifier, Dense, Normalize, Shorten, Step, Verdict
from common.checkpoints.weight_files import USUAL_WEIGHTS
from common.errors import StartupError
from worker.models.inventory import embedding_name, has_own_head
from worker.models.pooler import Layer
from worker.models.spec.model import Bias, ModelSpec
from worker.weights.matrices import TensorSlice, as_floats
from worker.weights.pickles import as_safetensors
from worker.weights.reader import Weights

CLASSIFIER_TENSORS = r"(classifier|score)\..*"
ACTIVATIONS: dict[str, Layer] = {
    "Identity": torch.nn.Identity(),
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
}


def load_layers(steps: Sequence[Step]) -> list[Layer]:
    """Load the steps that sentence-transformers keeps apart from the model."""
    layers: list[Layer] = []
    for step in steps:
        if isinstance(step, Normalize):
            layers.append(partial(functional.normalize, dim=0))
        elif isinstance(step, Shorten):
            layers.append(itemgetter(slice(step.num_outputs)))
        else:
            layers += _load_dense(step)
    return layers


def load_head(head: Classifier | Verdict, spec: ModelSpec, weights: Weights, tokenizer: Tokenizer) -> list[Layer]:
    """Load a head whose weights are among the model's own."""
    if isinstance(head, Verdict):
        return [_load_verdict(head, spec, weights, tokenizer)]
    if spec.is_causal:
        return [_load_linear(weights, "score")]
    if "classifier.out_proj.weight" in weights:  # RoBERTa's
        return [_load_linear(weights, "classifier.dense"), torch.tanh, _load_linear(weights, "classifier.out_proj")]
    return [_load_linear(weights, "bert.pooler.dense"), torch.tanh, _load_linear(weights, "classifier")]


def _load_dense(dense: Dense) -> list[Layer]:
    folder = dense.folder
    files = [folder / name for name in USUAL_WEIGHTS if (folder / name).is_file()]
    if not files:
        raise StartupError(f"{folder} has no {USUAL_WEIGHTS[0]}: use a complete checkpoint")
    if dense.activation not in ACTIVATIONS:
        raise StartupError(f"{folder} has the activation {dense.activation}, which is not served")
    return [_load_linear(Weights(as_safetensors(files[:1])), "linear"), ACTIVATIONS[dense.activation]]


def _load_linear(weights: Weights, name: str) -> Layer:
    weight = weights.read_any(f"{name}.weight").to(torch.float32, copy=True)
    bias = weights.read(f"{name}.bias", len(weight)).float() if f"{name}.bias" in weights else torch.zeros(len(weight))
    return partial(torch.addmv, bias.clone(), weight)


def _load_verdict(verdict: Verdict, spec: ModelSpec, weights: Weights, tokenizer: Tokenizer) -> Layer:
    """Load only the verdicts' rows of the LM head."""
    ids = [_token_id(token, tokenizer, spec.vocab_size) for token in verdict if token is not None]
    rows = TensorSlice(torch.tensor(ids))
    name = spec.names.head if has_own_head(spec, weights) else embedding_name(spec, weights)
    weight = as_floats(weights.matrix(name, spec.vocab_size, spec.hidden_size, rows)).to(torch.float32, copy=True)
    bias = torch.zeros(len(ids))
    if Bias.HEAD in spec.biases:
        bias += weights.read(f"{spec.names.head}.bias", spec.vocab_size, part=rows)

    def score(state: Tensor) -> Tensor:
        logits = torch.addmv(bias, weight, state) * spec.logit_scale
        if softcap := spec.logit_softcap:
            logits = torch.tanh(logits / softcap) * softcap
        return logits[:1] - logits[1:].sum()

    return score


def _token_id(token: int | str, tokenizer: Tokenizer, vocab_size: int) -> int:
    id_: int | None = tokenizer.token_to_id(token) if isinstance(token, str) else token
    if id_ is None or not 0 <= id_ < vocab_size:
        raise StartupError(f"the model scores by the token {token}, which is not in its vocabulary")
    return id_
