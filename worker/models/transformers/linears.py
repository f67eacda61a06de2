"""Moves a transformers module's weight matrices to our kernels, without changing any of its classes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from worker.kernels.interface import Kernels
from worker.kernels.operands import Linear

METADATA_GETTERS = Tensor.dtype.__get__, Tensor.device.__get__, Tensor.shape.__get__  # type: ignore[attr-defined]


class KernelWeight:
    """Stands in for a matrix that is now in the kernels' layout. torch hands it `F.linear` and `F.embedding`."""

    def __init__(self, weight: Tensor, kernels: Kernels) -> None:
        self.dtype = weight.dtype
        self.device = weight.device
        self.shape = weight.shape
        self._kernels = kernels
        self._layer = kernels.prepare(Linear(_narrowest(weight)))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None
    ) -> Any:
        x, weight, *rest = args
        if function is functional.linear:
            return weight._linear(x, *rest, **(kwargs or {}))
        if function is functional.embedding:  # a table that is tied to the LM head
            return weight._embed(x)
        return NotImplemented

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        num_outputs, num_inputs = self.shape
        rows = x.reshape(-1, num_inputs).to(self._kernels.dtype)
        y = self._kernels.product(rows, self._layer, num_outputs)
        if bias is not None:
            y += bias
        return y.view(*x.shape[:-1], num_outputs).to(x.dtype)

    def _embed(self, ids: Tensor) -> Tensor:
        num_rows, width = self.shape
        if ids.min() < 0 or ids.max() >= num_rows:  # the kernel does not check
            raise IndexError("a token is outside the embedding table")
        flat_ids = ids.flatten().int().contiguous()
        out = torch.empty(len(flat_ids), width, dtype=self._kernels.dtype)
        self._kernels.run_once(lambda: self._kernels.embed(flat_ids, self._layer, out))
        return out.view(*ids.shape, width).to(self.dtype)


class _WeightUses(TorchFunctionMode):
    """Records which parameters a forward pass gives to `F.linear`, and which it reads in some other way."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.multiplied: set[int] = set()  # these hold the ids of parameters
        self.read: set[int] = set()
        self._parameter_ids = {id(parameter): id(parameter) for parameter in module.parameters()}
        self._experts: list[Tensor] = []  # kept alive, so that no other tensor gets their ids

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in METADATA_GETTERS:
            return result
        for operand in tree_leaves((args, kwargs)):
            parameter_id = self._parameter_ids.get(id(operand))
            if parameter_id is None:
                continue
            is_weight = len(args) > 1 and operand is args[1] and operand.dim() == 2
            if function is functional.linear and is_weight:
                self.multiplied.add(parameter_id)
            elif function is Tensor.__getitem__ and operand.dim() == 3 and _is_one_index(args[1]):
                self._parameter_ids[id(result)] = parameter_id  # one expert of a stack
                self._experts.append(result)
            elif not (function is functional.embedding and is_weight):
                self.read.add(parameter_id)
        return result


def move_weights(module: Any, kernels: Kernels, run_module: Callable[[], object]) -> float:
    """Replace each parameter that `run_module` only multiplies by, and free it. The others stay with torch.

    Return the share that was moved, of all the weights that a pass reads but for the embedding tables.
    """
    with _WeightUses(module) as uses:
        run_module()
    movable = uses.multiplied - uses.read
    sizes = {id(parameter): parameter.numel() for parameter in module.parameters()}
    moved_share = sum(sizes[key] for key in movable) / sum(sizes[key] for key in movable | uses.read)
    del uses  # its views would keep the stacks of experts alive

    moved: dict[int, KernelWeight | list[KernelWeight]] = {}  # tied parameters are moved once
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            key = id(parameter)
            if key not in movable:
                continue
            if key not in moved:
                moved[key] = _stand_in(parameter, kernels)
            delattr(part, name)
            setattr(part, name, moved[key])
    return moved_share


def _stand_in(parameter: Tensor, kernels: Kernels) -> KernelWeight | list[KernelWeight]:
    if parameter.dim() == 3:
        return [KernelWeight(expert, kernels) for expert in parameter]
    return KernelWeight(parameter, kernels)


def _is_one_index(index: Any) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0)


def _narrowest(weight: Tensor) -> Tensor:
    """Return the weight in 16 bits if that loses nothing, as when its checkpoint has 16. Decoding is memory-bound."""
    for dtype in torch.bfloat16, torch.float16:
        narrow = weight.to(dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow
    return weight
