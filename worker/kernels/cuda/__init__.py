"""The `cuda` kernels: cuBLAS, Triton and flash-attn, replayed as CUDA graphs."""
