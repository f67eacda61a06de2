"""Kernels in numba. Each sums in one fixed order, so a row's result never depends on its batch."""
