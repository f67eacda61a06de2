"""The kinds of layer that take each token by itself."""

from dataclasses import dataclass

from worker.kernels.operands import Routing


@dataclass(frozen=True)
class MlpSpec:
    size: int  # the intermediate size


@dataclass(frozen=True)
class MoeSpec:
    """A sparse mixture of experts."""

    num_experts: int
    size: int  # the intermediate size of one expert
    routing: Routing
    routed_scale: float = 1.0  # of the routed experts' weights
    weighs_inputs: bool = False  # a token's one expert has its input weighted, and not its result
    latent_size: int = 0  # the routed experts work in this smaller width, between two projections; 0 if they do not
    shared_size: int = 0  # of the expert that every token goes through; 0 for none


@dataclass(frozen=True)
class MoeBesideMlpSpec(MoeSpec):
    """Gemma 4's mixture. Its shared expert is the layer's MLP, and it and the routed ones each have their own norms."""
