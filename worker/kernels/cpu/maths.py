"""Partial loads and stores, reductions, exponentials and activations, on vectors."""

import math

from worker.kernels.cpu.compiler import inlined
from worker.kernels.cpu.llvm import LANES
from worker.kernels.cpu.vector import (
    Pointer,
    Vector,
    fma,
    if_less,
    lane,
    load,
    rotate,
    scratch,
    splat,
    store,
    to_exponent,
)
from worker.kernels.operands import SWIGLU_ALPHA, Activation

# Adding this rounds a float32 to a whole number, and leaves that number plus the exponent's bias in its lowest bits.
ROUNDER = 1.5 * 2**23 + 127
SMALLEST_RANGE = 1e-15  # that is rounded to integers. Below it, results could be subnormal, which is slow
LOG2_E = 1 / math.log(2)
EXP2_SERIES = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))  # Taylor's


@inlined
def load_some(pointer: Pointer, count: int) -> Vector:
    """Read no more than `count` numbers; the other lanes are 0."""
    if count >= LANES:
        return load(pointer)
    padded = scratch(LANES)
    for index in range(LANES):
        padded[index] = pointer[index] if index < count else 0.0
    return load(padded)


@inlined
def store_some(pointer: Pointer, vector: Vector, count: int) -> None:
    """Write no more than `count` numbers."""
    if count >= LANES:
        store(pointer, vector)
    else:
        for index in range(count):
            pointer[index] = lane(vector, index)


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    return if_less(a, b, b, a)


@inlined
def magnitude(x: Vector) -> Vector:
    return maximum(x, 0.0 - x)


@inlined
def round_whole(x: Vector) -> Vector:
    """Round to the nearest whole number. `x` must be below 2^22."""
    return x + ROUNDER - ROUNDER


@inlined
def sum_of_lanes(x: Vector) -> Vector:
    """Return the sum of all lanes, in every lane."""
    x = x + rotate(x, 8)
    x = x + rotate(x, 4)
    x = x + rotate(x, 2)
    return x + rotate(x, 1)


@inlined
def max_of_lanes(x: Vector) -> Vector:
    """Return the highest of all lanes, in every lane."""
    x = maximum(x, rotate(x, 8))
    x = maximum(x, rotate(x, 4))
    x = maximum(x, rotate(x, 2))
    return maximum(x, rotate(x, 1))


@inlined
def exp2(x: Vector) -> Vector:
    """Compute 2^x, for x up to 127. It is exactly 1 at 0 and exactly 0 far below, which masking relies on."""
    x = maximum(x, splat(-127.0))
    rounded = x + ROUNDER
    fraction = x - (rounded - ROUNDER)
    series = splat(EXP2_SERIES[0])
    for coefficient in EXP2_SERIES[1:]:
        series = fma(series, fraction, coefficient)
    return series * to_exponent(rounded)


@inlined
def exp(x: Vector) -> Vector:
    clamped = if_less(88.0, x, 88.0, x)  # any more would overflow float32
    return exp2(clamped * LOG2_E)


@inlined
def tanh(x: Vector) -> Vector:
    return 1.0 - 2.0 / (exp(2.0 * x) + 1.0)


@inlined
def normal_cdf(x: Vector) -> Vector:
    """Compute the standard normal CDF, by Abramowitz and Stegun's formula 7.1.26 for erf, good to 1.5e-7."""
    t = 1.0 / fma(magnitude(x), 0.3275911 / math.sqrt(2), 1.0)
    series = splat(1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, coefficient)
    tail = 0.5 * series * t * exp(-0.5 * x * x)
    return if_less(x, 0.0, tail, 1.0 - tail)


@inlined
def activate(x: Vector, activation: int) -> Vector:
    if activation == Activation.SILU:
        return x / (1.0 + exp(0.0 - x))
    if activation == Activation.GELU_TANH:  # (1 + tanh u) / 2 is 1 / (1 + e^-2u)
        return x / (1.0 + exp(-2 * math.sqrt(2 / math.pi) * x * fma(x * x, 0.044715, 1.0)))
    if activation == Activation.GELU:
        return x * normal_cdf(x)
    if activation == Activation.RELU:
        return maximum(x, splat(0.0))
    if activation == Activation.RELU_SQUARED:
        return x * maximum(x, splat(0.0))
    if activation == Activation.SIGMOID:
        return 1.0 / (1.0 + exp(0.0 - x))
    return x


@inlined
def clamped_swiglu(gate: Vector, up: Vector, limit: float) -> Vector:
    gate = if_less(limit, gate, limit, gate)
    up = maximum(if_less(limit, up, limit, up), splat(-limit))
    return gate / (1.0 + exp(-SWIGLU_ALPHA * gate)) * (up + 1.0)
