"""What a model asks of the kernels, as far as that bears on which are chosen and checked."""

from collections.abc import Sequence
from typing import NamedTuple

from worker.kernels.operands import AttentionConfig, Routing


class Workload(NamedTuple):
    heads: Sequence[AttentionConfig] = ()  # of each layer that has attention
    mixtures: Sequence[tuple[int, Routing]] = ()  # each kind of mixture's number of experts, and its routing
    is_recurrent: bool = False
    is_quantized: bool = False
    has_fp8_activations: bool = False  # the checkpoint or `--quantize fp8` asks for them
