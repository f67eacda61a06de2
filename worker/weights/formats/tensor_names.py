"""The tensors that each quantized format adds to a checkpoint."""

_GPTQ = "qweight", "qzeros", "scales"
_SCALED = "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"
_FOUR_BIT = "absmax", "quant_map", "nested_absmax", "nested_quant_map"
_FOUR_BIT_STATES = "quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"
FOUR_BIT_PARTS = _FOUR_BIT + _FOUR_BIT_STATES  # what follows `weight.` in bitsandbytes' names
# The tensors that a format has for each layer, by the format's name.
LAYER_TENSORS = {
    "gptq": (*_GPTQ, "g_idx"),
    "awq": _GPTQ,
    "compressed-tensors": _SCALED,
    "fp8": _SCALED,
    "bitsandbytes": ("SCB", "weight_format", *(f"weight.{part}" for part in FOUR_BIT_PARTS)),
}
# Patterns for the tensors that it has elsewhere.
OTHER_TENSORS = {
    "gptq": ("gptq_(bits|groupsize)",),
    "awq": ("gptq_(bits|groupsize)", r"(act|gelu_impl)\.scales"),
}
