"""peft's LoRA adapters, as they are stored."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from common.errors import StartupError
from worker.weights.matrices import Matrix, Part, as_floats
from worker.weights.reader import Weights

# Each changes what an adapter computes.
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
)
# These took the adapter's start out of the base's weights, so it fits only that changed base.
BASE_CHANGING = "pissa", "olora", "corda", "loftq", "lora_ga"
PREFIX, HEAD = "base_model.model.", "lm_head.weight"

log = logging.getLogger(__name__)


class Adapter:
    def __init__(self, name: str, config: dict[str, Any], weights: Weights) -> None:
        self.name = name
        self._config = config
        self._weights = weights
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise self.refusal(f"is of the type {kind}")
        for option in filter(config.get, UNSUPPORTED):
            raise self.refusal(f"has {option}")
        if str(start := config.get("init_lora_weights")).startswith(BASE_CHANGING):
            raise self.refusal(f"has init_lora_weights={start}")
        names = [name.removeprefix(PREFIX) for name in weights]
        self.modules = [name.removesuffix(".lora_A.weight") for name in names if name.endswith(".lora_A.weight")]
        self.whole_tensors = [name for name in names if ".lora_" not in name]  # as of `modules_to_save` and `bias`
        for other in set(names) - {
            *self.whole_tensors,
            *(f"{module}.lora_{x}.weight" for module in self.modules for x in "AB"),
        }:
            raise self.refusal(f"has the tensor {other}")
        if not self.modules:
            raise self.refusal("changes no layer")

    def refusal(self, what: str) -> StartupError:
        return StartupError(f"the adapter {self.name} {what}, which is not supported: merge it into its base with peft")

    def factors(self, module: str, num_outputs: int, num_inputs: int) -> tuple[Tensor, Tensor]:
        """Down and up, in float32. The module's weight changes by `up @ down`."""
        down, up = (self._weights.read_any(f"{PREFIX}{module}.lora_{x}.weight").float() for x in "AB")
        rank, patterns = len(down), self._config.get("alpha_pattern") or {}
        if (len(up), down.shape[1], up.shape[1]) != (num_outputs, num_inputs, rank):
            raise StartupError(
                f"{module} of the adapter {self.name} does not fit the model: check that this is its base"
            )
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(matching, self._config.get("lora_alpha", 8))
        return down, up * (alpha / rank**0.5 if self._config.get("use_rslora") else alpha / rank)

    def whole_tensor(self, name: str) -> Tensor:
        return self._weights.read_any(PREFIX + name)

    @property
    def keeps_ties(self) -> bool:
        return bool(self._config.get("ensure_weight_tying"))

    @property
    def is_transposed(self) -> bool:
        return bool(self._config.get("fan_in_fan_out"))


class Merged(Weights):
    """A base's tensors, changed by an adapter as they are read. A quantized layer that it changes becomes floats."""

    def __init__(self, base: Weights, adapter: Adapter) -> None:
        super().__init__(files=[])
        self.format = base.format
        self._base = base
        self._adapter = adapter
        for module in adapter.modules:
            if not any(f"{module}.{ending}" in base for ending in ("weight", "qweight", "weight_packed")):
                raise adapter.refusal(f"changes {module}, a layer that its base does not store")
        self._modules = {f"{module}.weight": module for module in adapter.modules}
        self._modules |= {base.stored_name(name): module for name, module in self._modules.items() if name in base}
        self._replaced = {name.replace(".base_layer", ""): name for name in adapter.whole_tensors}
        self._replaced |= {base.stored_name(name): own for name, own in self._replaced.items() if name in base}
        self._kept_head: str | None = None
        for name in self._replaced.keys() & set(base):
            if adapter.whole_tensor(self._replaced[name]).shape != base.read_any(name).shape:
                raise adapter.refusal(f"changes the size of {name}")
            if re.search("embed_tokens|wte|word_embeddings[.]", name) and HEAD not in self and not adapter.keeps_ties:
                self._kept_head = name  # peft's copy of the embedding is no longer tied to the head
        if self.format:
            log.warning("The layers that the adapter changes become floats: give it as --lora-adapters to avoid that")

    def __contains__(self, name: str) -> bool:
        return name in self._base or name in self._replaced or bool(self._kept_head and name == HEAD)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._base, *self._replaced, *[HEAD] * bool(self._kept_head)]))

    def stored_name(self, name: str) -> str:
        return name if name in self._replaced or name == HEAD else self._base.stored_name(name)

    def matrix(self, name: str, num_outputs: int, num_inputs: int, part: Part, *, transposed: bool = False) -> Matrix:
        packed = self.format.read(self._base, name, num_outputs, num_inputs) if self.format else None
        if packed is None or f"{name}.weight" in self._replaced:
            return self._floats(name, num_outputs, num_inputs, part, transposed)
        if not (module := self._modules.get(f"{name}.weight")):
            return part.of(packed)
        down, up = self._adapter.factors(module, num_outputs, num_inputs)
        return part.take(torch.addmm(as_floats(packed).float(), up, down))

    def read_any(self, name: str) -> Tensor:
        if own := self._replaced.get(name):
            return self._adapter.whole_tensor(own)
        stored = self._base.read_any(self._kept_head if self._kept_head and name == HEAD else name)
        if not (module := self._modules.get(name)):
            return stored
        weight = stored.T if self._adapter.is_transposed else stored
        down, up = self._adapter.factors(module, *weight.shape)
        merged = torch.addmm(weight.float(), up, down)
        return merged.T if self._adapter.is_transposed else merged
