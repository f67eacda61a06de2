"""Compiles every launch for GPUs that need not be there. Prints each kernel's name and bytes of shared memory."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.kernels import recur_in_steps
from worker.kernels.batch import Chunk
from worker.kernels.batch_buffers import BatchBuffers
from worker.kernels.cuda import experts, int4, matmul, sampling, scaled_mm
from worker.kernels.cuda.backend import CudaKernels
from worker.kernels.operands import Activation, AttentionConfig, Blocks, ExpertRows, Linear, Norm, Routing, Scoring
from worker.weights.matrices import QUANTIZERS

CPU = torch.device("cpu")
NUM_TOKENS = 9
# A dtype, the attention, the activations, and whether the norm is LayerNorm.
CASES = [
    (torch.bfloat16, AttentionConfig(32, 8, 128, 0.1), [Activation.SILU, Activation.GELU], False),
    (torch.float16, AttentionConfig(8, 4, 256, 0.1, 1024, 50.0, torch.ones(8)), [Activation.GELU_TANH], True),
    (torch.float16, AttentionConfig(71, 1, 80, 0.1), [Activation.RELU], True),
    (torch.bfloat16, AttentionConfig(8, 1, 64, 0.1, 128, sinks=torch.ones(8)), [Activation.CLAMPED_SWIGLU], False),
    (torch.bfloat16, AttentionConfig(8, 1, 512, 0.1, 8192, is_chunked=True), [Activation.RELU_SQUARED], False),
    (torch.bfloat16, AttentionConfig(32, 1, 576, 0.1, latent_size=512), [], False),
    (torch.float32, AttentionConfig(2, 2, 256, 0.1), [], False),
]


def launch_attention(kernels, heads, centered):
    """Launch a decode and a prefill. Models with LayerNorm go without rotary embeddings here."""
    batch = BatchBuffers(NUM_TOKENS, 2, 8, CPU).fill([Chunk([0], 5, [0]), Chunk([0] * 8, 0, [1])])
    qkv = torch.ones(NUM_TOKENS, sum(heads.widths), dtype=kernels.dtype)
    out = qkv.new_ones(NUM_TOKENS, heads.num_query_heads * heads.value_size)
    cache = qkv.new_ones(2, *kernels.page_shape(heads))
    rotary = None if centered else torch.ones(NUM_TOKENS, 2, (heads.size - heads.latent_size) // 2)
    kernels.rotate_and_cache(qkv, heads, rotary, batch, cache)
    kernels.attend(qkv, heads, batch, cache, out)
    if centered:
        kernels.rotate_and_cache(qkv, heads, None, batch, cache.to(torch.float8_e5m2))
    elif heads.size == 128:
        kernels.attend(qkv, heads, batch, cache.to(torch.float8_e4m3fn), out)


def launch_float_layers(kernels, width, activations, centered):
    wide = torch.ones(NUM_TOKENS, width, dtype=kernels.dtype)
    narrow = wide.new_ones(NUM_TOKENS, 8)
    norm = Norm(torch.ones(width), torch.ones(width) if centered else None, 1e-5, centered)
    kernels.norm(wide, norm, wide, add=centered)
    for most_rows in 1, 64:
        blocks = Blocks(torch.zeros(2, 3, dtype=torch.int32), most_rows)
        kernels.linear(wide, Linear(wide.new_ones(16, width), num_members=2), narrow, blocks=blocks)
    kernels.finish_residual_branch(narrow, Linear(wide.new_ones(width, 8)), wide, norm, wide)
    for activation in activations:
        kernels.linear(narrow, Linear(wide.new_ones(2 * width, 8), None, activation, gated=True, limit=7.0), wide)


def launch_quantized_layers(kernels):
    weights = {name: QUANTIZERS[name](torch.ones(8, 256)) for name in ("int4", "int8", "fp8")}
    weights["table"] = replace(weights["int4"], table=torch.ones(16))
    for name, num_rows in ("int4", 9), ("int8", 99), ("fp8", 9), ("table", 9):
        layer = kernels.prepare(Linear(weights[name], torch.ones(8)))
        x = torch.ones(num_rows, 256, dtype=kernels.dtype)
        kernels.linear(x, layer, x.new_ones(num_rows, 8))
        matmul.unpack(layer.weight, slice(0, 8), x.new_ones(8, 256))

    tiled = int4.TiledInt4(torch.ones(1, 2, 32, 4, dtype=torch.int32), x.new_ones(4, 8, 2), group_size=64)
    int4.unpack(tiled, slice(0, 8), x.new_ones(8, 256))
    torch._scaled_mm = lambda *_, **__: None  # only the rounding before it is ours
    scaled_mm.multiply(x.new_ones(NUM_TOKENS, 14336), kernels.prepare(Linear(weights["fp8"])).weight, None, x)


def launch_routing():
    x = torch.ones(NUM_TOKENS, 2048, dtype=torch.bfloat16)
    chosen = torch.zeros(NUM_TOKENS, 8, dtype=torch.int32)
    weights = chosen.float()
    grouped = Routing(8, Scoring.SIGMOID, num_groups=8, top_groups=4, bias=torch.ones(256), scales=torch.ones(256))
    for routing in Routing(8), Routing(1, renormalize=False), grouped:
        experts.route(x.new_ones(NUM_TOKENS, 256), routing, chosen, weights)
    blocks = Blocks(chosen.new_zeros(72, 3), NUM_TOKENS, chosen.new_zeros(128))
    experts.dispatch(x, chosen, range(128, 256), ExpertRows(x.repeat(8, 1), chosen, blocks), block_rows=64)
    experts.combine(x.repeat(8, 1), chosen, weights, x)


def launch_all():
    for dtype, heads, activations, centered in CASES:
        kernels = CudaKernels(CPU, dtype)
        launch_attention(kernels, heads, centered)
        launch_float_layers(kernels, heads.widths[0], activations, centered)
    launch_quantized_layers(CudaKernels(CPU, torch.bfloat16))
    launch_routing()
    for delta_rule in False, True:
        recur_in_steps(CudaKernels(CPU, torch.bfloat16), [1], 0, delta_rule=delta_rule, key_size=128, value_size=128)
    for dtype, vocab_size in (torch.bfloat16, 128256), (torch.float32, 1001):
        sampling.sample(torch.ones(2, vocab_size, dtype=dtype), torch.ones(2, 5))


def compile_only(function, grid):
    """Stand in for `kernel[grid]`."""

    def launch(*arguments, **options):
        kernel = function.run(*arguments, **options, grid=grid, warmup=True)
        assert kernel.asm["cubin"]
        print(kernel.name, kernel.metadata.shared)

    return launch


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = compile_only
    launch_all()
