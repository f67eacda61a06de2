"""The fused routing and the library kernels, against `reference`."""

from dataclasses import replace

import pytest
import torch

from tests.support.devices import ON_GPU
from tests.support.kernels import REFERENCE, apply_linear
from tests.support.simulated_gpu import DEVICE
from worker.kernels.cuda import experts as moe
from worker.kernels.cuda import int4, matmul, trials
from worker.kernels.cuda.backend import CudaKernels
from worker.kernels.cuda.fast_paths import FastPath
from worker.kernels.operands import NO_ROW, Activation, Blocks, ExpertRows, Linear, Routing, Scoring
from worker.kernels.reference import packed
from worker.kernels.reference.backend import ReferenceKernels
from worker.weights.fp8 import Fp8
from worker.weights.quantized import Quantized
from worker.weights.rounding import Scheme, quantize

ROUTINGS = {
    "softmax": Routing(3),
    "one": Routing(1, Scoring.SIGMOID, renormalize=False),
    "best of a group": Routing(2, renormalize=False, num_groups=3, top_groups=2, group_top_k=1),
    "sums of groups": Routing(5, Scoring.SIGMOID, num_groups=6, top_groups=3),
}


@pytest.fixture(autouse=True)
def gpu(request):
    return None if ON_GPU else request.getfixturevalue("simulated")


def kernels_with(path, dtype=torch.bfloat16):
    major, minor = torch.cuda.get_device_capability()
    if (path is FastPath.SCALED_MM and (major, minor) < (8, 9)) or (path is FastPath.GROUPED_MM and major < 9):
        pytest.skip("this GPU lacks it")
    return CudaKernels(DEVICE, dtype, fast_paths={path})


def relative_error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


def route(kernels, logits, routing):
    experts = torch.zeros(len(logits), routing.top_k, dtype=torch.int32, device=kernels.device)
    weights = torch.zeros_like(experts, dtype=torch.float32)
    kernels.route(logits.to(kernels.device), routing, experts, weights)
    return experts.cpu(), weights.cpu()


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing(name):
    logits = torch.randn(7, 18)
    bias, scales = torch.randn(18) / 4, torch.rand(18)
    routing = ROUTINGS[name]
    on_device = replace(routing, bias=bias.to(DEVICE), scales=scales.to(DEVICE))
    kernels = kernels_with(FastPath.FUSED_ROUTING, torch.float32)
    torch.testing.assert_close(route(kernels, logits, routing), route(REFERENCE, logits, routing))
    expected = route(REFERENCE, logits, replace(routing, bias=bias, scales=scales))
    torch.testing.assert_close(route(kernels, logits, on_device), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ROUTINGS)
def test_ties_and_nan_still_get_different_experts_that_exist(name):
    logits = torch.tensor([[0.0], [torch.nan], [torch.inf], [-torch.inf]]).repeat(1, 18)
    experts, _ = route(kernels_with(FastPath.FUSED_ROUTING, torch.float32), logits, ROUTINGS[name])
    assert all(len(set(row) & set(range(18))) == ROUTINGS[name].top_k for row in experts.tolist())


def through_experts(kernels, x, experts, weights, local_experts, layer):
    """Return the result, the row of each choice, the blocks that have rows, and the experts' ends."""
    x, experts = x.to(kernels.device, kernels.dtype), experts.to(kernels.device)
    num_choices = experts.numel()
    table = experts.new_full((min(num_choices, len(local_experts) + num_choices // kernels.block_rows), 3), 7)
    blocks = Blocks(table, len(x), experts.new_zeros(len(local_experts)))
    rows, results = x.new_zeros(2, num_choices, x.shape[1])
    row_indices = torch.zeros_like(experts)
    out = torch.zeros_like(x)
    kernels.dispatch(x, experts, local_experts, ExpertRows(rows, row_indices, blocks))
    kernels.linear(rows, kernels.prepare(layer), results, blocks=blocks)
    kernels.combine(results, row_indices, None if weights is None else weights.to(kernels.device), out)
    used_blocks = [block for block in table.tolist() if block[2]]
    return out.float().cpu(), row_indices.tolist(), used_blocks, blocks.ends.tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, at rows that no expert has written
@pytest.mark.parametrize("path", [FastPath.FUSED_ROUTING, FastPath.GROUPED_MM])
@pytest.mark.parametrize(("num_tokens", "local_experts"), [(1, range(6)), (70, range(6)), (70, range(2, 5))])
def test_experts(path, num_tokens, local_experts, monkeypatch):
    monkeypatch.setattr(moe, "TILE_CHOICES", 64)
    likes = torch.tensor([0, 0, 9, -9, 0, 0])  # so one expert has two blocks, and one has none
    experts = (torch.rand(num_tokens, 6) + likes).topk(2).indices.int()
    weights = torch.rand(num_tokens, 2) if num_tokens > 1 else None
    num_members = len(local_experts)
    layer = Linear(torch.randn(num_members * 48, 24), None, Activation.SILU, gated=True, num_members=num_members)
    inputs = torch.randn(num_tokens, 24), experts, weights, local_experts, layer
    if path is FastPath.GROUPED_MM and num_tokens > 1:
        monkeypatch.delattr(matmul, "multiply")

    actual, *placement = through_experts(kernels_with(path), *inputs)
    expected, *expected_placement = through_experts(REFERENCE, *inputs)
    assert placement == expected_placement
    assert any(NO_ROW in rows for rows in placement[0]) == (num_members < 6)
    assert relative_error(actual, expected) < 0.03


@pytest.mark.parametrize("num_rows", [1, int4.MAX_ROWS + 1])
@pytest.mark.parametrize("kind", ["rounded", "act-order"])
def test_torch_s_int4_product_and_unpacking_its_layout(kind, num_rows, monkeypatch):
    monkeypatch.setattr(packed, "SLAB_WEIGHTS", 1)
    weight = quantize(torch.randn(144, 256), Scheme(4, 64))
    if kind == "act-order":
        weight = Quantized.from_groups(weight.codes, weight.scales, weight.zeros, 4, torch.randperm(256) // 64)
    layer = Linear(weight, torch.randn(144))
    kernels = kernels_with(FastPath.INT4_MM)
    prepared = kernels.prepare(layer).weight
    assert isinstance(prepared, int4.TiledInt4)
    assert prepared.nbytes == 144 * 256 * (4 + 32 / 64) / 8
    x = torch.randn(num_rows, 256)
    for residual in None, torch.randn(num_rows, 144):
        expected = apply_linear(REFERENCE, layer, x, residual)
        assert relative_error(apply_linear(kernels, layer, x, residual), expected) < 0.01


@pytest.mark.parametrize(
    ("shape", "scheme"), [((12, 128), Scheme(4, 64)), ((8, 192), Scheme(4, 64)), ((8, 128), Scheme(4, 16))]
)
def test_weights_that_torch_s_int4_product_refuses_stay_on_our_kernel(shape, scheme):
    layer = Linear(quantize(torch.randn(shape), scheme))
    x = torch.randn(2, shape[1])
    actual = apply_linear(kernels_with(FastPath.INT4_MM), layer, x)
    assert relative_error(actual, apply_linear(REFERENCE, layer, x)) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_s_fp8_product_rounds_each_token_by_its_own_scale(dtype):
    x = (torch.randn(4, 48) * torch.tensor([[0.01], [1], [100], [0]])).to(dtype).float()
    layer = Linear(Fp8.round(torch.randn(32, 48)), torch.randn(32) / 100)
    expected = apply_linear(REFERENCE, layer, Fp8.round(x).dequantize())
    assert relative_error(apply_linear(kernels_with(FastPath.SCALED_MM, dtype), layer, x), expected) < 0.01
    assert relative_error(apply_linear(REFERENCE, layer, x), expected) > 0.01


def weight_of(kind):
    floats = torch.randn(134, 111)
    four_bits = quantize(floats, Scheme(4, 32, scales_columns=False))
    codes, scales, zeros = four_bits.codes, four_bits.scales, four_bits.zeros
    return {
        "4 bits": quantize(floats, Scheme(4, 32)),
        "8 bits": quantize(floats, Scheme(8, 48)),
        "sorted": Quantized.from_groups(codes, scales, zeros, 4, torch.randint(4, (111,))),
        "one group": Quantized(codes, scales[:, :1], zeros[:, :1], 4, 111),
        "table": replace(four_bits, zeros=0 * zeros, table=torch.randn(16)),
        "fp8 blocks": Fp8(Fp8.round(floats).codes, torch.rand(134, 2) / 99, 64),
    }[kind]


@pytest.mark.parametrize("kind", ["4 bits", "8 bits", "sorted", "one group", "table", "fp8 blocks"])
def test_many_rows_are_multiplied_by_a_slab_of_floats_at_a_time(kind, monkeypatch):
    monkeypatch.setattr(packed, "SLAB_WEIGHTS", 1)
    monkeypatch.delattr(matmul, "multiply")
    layer = Linear(weight_of(kind), torch.randn(134))
    x = torch.randn(matmul.MAX_ROWS + 1, 111)
    expected = apply_linear(REFERENCE, layer, x)
    for kernels in kernels_with(FastPath.UNPACKED_MM, torch.float32), ReferenceKernels(DEVICE, torch.float32):
        assert relative_error(apply_linear(kernels, layer, x), expected) < 1e-5


def test_routing_dispatch_and_combine_take_five_launches(simulated):
    counts = []
    for fast_paths in (), {FastPath.FUSED_ROUTING}:
        kernels = CudaKernels(DEVICE, torch.float32, fast_paths=fast_paths)
        step = next(trials.mixture(8, Routing(2), 3, kernels))
        simulated.counts.clear()
        step.forward(step.batch)
        counts.append(simulated.counts.copy())
    assert counts[0]["launches"] > 30
    assert counts[1] == {"launches": 5 + 1}  # with the experts' product
