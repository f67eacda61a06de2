"""Stand-ins on the simulated GPU for torch's CUDA-only operators, with the demands that torch's sources make."""

import numpy as np
import torch

from tests.support.simulated_gpu import SimulatedGpu, as_one_launch

E4M3 = torch.float8_e4m3fn
# Where in a word each of a thread's eight codes lies, and which of 32 columns it is for the first thread of a row.
SHIFTS = 0, 16, 4, 20, 8, 24, 12, 28
COLUMNS = 0, 1, 8, 9, 16, 17, 24, 25


def install(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_grouped_mm", grouped_mm)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert_weight_to_int4pack)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", weight_int4pack_mm)
    _teach_the_interpreter_bfloat16(monkeypatch)


@as_one_launch
def scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype, out):
    """With a scale for each row of `a` and each column of `b`."""
    assert SimulatedGpu.current.capability >= (8, 9)
    assert a.dtype == b.dtype == E4M3
    assert a.stride(1) == b.stride(0) == 1
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0
    assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
    assert all(scale.dtype == torch.float32 and scale.is_contiguous() for scale in (scale_a, scale_b))
    assert out.dtype == out_dtype in (torch.bfloat16, torch.float16)
    assert out.shape == (len(a), b.shape[1])
    product = (a.float() @ b.float()) * scale_a * scale_b
    if bias is not None:
        assert (bias.dtype, bias.shape) == (out_dtype, (b.shape[1],))
        product += bias
    return out.copy_(product)


@as_one_launch
def grouped_mm(a, b, offs, bias, out_dtype):
    """The fast path, for rows that `offs` divides among the matrices of `b`."""
    assert SimulatedGpu.current.capability[0] in (9, 10)
    assert a.dtype == b.dtype == torch.bfloat16
    assert (a.dim(), b.dim(), bias, out_dtype) == (2, 3, None, None)
    assert (offs.dtype, offs.shape) == (torch.int32, (len(b),))
    assert len(b) < 1024
    assert a.stride(1) == b.stride(1) == 1
    assert a.stride(0) % 8 == b.stride(2) % 8 == 0
    assert a.data_ptr() % 16 == b.data_ptr() % 16 == 0
    out = a.new_full((len(a), b.shape[2]), torch.nan)
    ends = offs.tolist()
    for matrix, start, end in zip(b, [0, *ends], ends, strict=False):
        assert start <= end <= len(a)
        out[start:end] = a[start:end].float() @ matrix.float()
    return out


@as_one_launch
def convert_weight_to_int4pack(pairs, inner_k_tiles):
    assert SimulatedGpu.current.capability >= (8, 0)
    assert (pairs.dtype, pairs.dim(), pairs.is_contiguous()) == (torch.uint8, 2, True)
    assert inner_k_tiles in (2, 4, 8)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=2).flatten(1).long()
    assert len(codes) % 8 == codes.shape[1] % (16 * inner_k_tiles) == 0
    rows, columns = _places(len(codes) // 8, codes.shape[1] // (16 * inner_k_tiles), inner_k_tiles // 2)
    return (codes[rows, columns] << torch.tensor(SHIFTS)).sum(dim=-1).int()


@as_one_launch
def weight_int4pack_mm(x, words, group_size, scales_and_zeros):
    num_row_tiles, num_column_tiles, num_threads, num_words = words.shape
    num_outputs, num_inputs = 8 * num_row_tiles, 32 * num_words * num_column_tiles
    assert (words.dtype, num_threads, x.shape[1]) == (torch.int32, 32, num_inputs)
    assert x.dtype == scales_and_zeros.dtype == torch.bfloat16
    assert all(tensor.is_contiguous() for tensor in (x, words, scales_and_zeros))
    assert group_size in (32, 64, 128, 256)
    assert scales_and_zeros.shape == (num_inputs / group_size, num_outputs, 2)
    codes = torch.empty(num_outputs, num_inputs)
    codes[_places(num_row_tiles, num_column_tiles, num_words)] = (words[..., None] >> torch.tensor(SHIFTS) & 15).float()
    scales, zeros = scales_and_zeros.float().repeat_interleave(group_size, dim=0).unbind(2)
    return (x.float() @ ((codes.T - 8) * scales + zeros)).bfloat16()


def _places(num_row_tiles, num_column_tiles, num_words):
    """Return the row and the column of each code of each word."""
    ranges = [torch.arange(size) for size in (num_row_tiles, num_column_tiles, 32, num_words)]
    row_tile, column_tile, thread, word, column = torch.meshgrid(*ranges, torch.tensor(COLUMNS), indexing="ij")
    return 8 * row_tile + thread // 4, 32 * (column_tile * num_words + word) + 2 * (thread % 4) + column


def _teach_the_interpreter_bfloat16(monkeypatch):
    """It holds bfloat16 as integers, which it would multiply as such, and it converts to them without rounding."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_and_round(builder, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widen(x), dtype)
        rounded = torch.tensor(widen(x).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_and_round)
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    )
