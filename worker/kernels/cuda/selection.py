"""Chooses the parts of the `cuda` kernels that suit a model and a GPU, and that pass their start-up checks."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from worker.kernels.cuda import checks, flash, flash3, grouped_mm, int4, matmul, trials
from worker.kernels.cuda.backend import CudaKernels
from worker.kernels.cuda.fast_paths import FastPath
from worker.kernels.cuda.trials import Trial
from worker.kernels.shard import Shard
from worker.kernels.workload import Workload

FEW_ROWS = 3
WEIGHT_BITS = 4, 8, None  # None for FP8
REBUILD = f"pip uninstall flash-attn; {flash.INSTALL} --no-cache-dir"
ADVICE = {FastPath.FLASH_ATTN_2: f". Build it for this torch and GPU: {REBUILD}"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """Every shard must make the same calls, since they agree on each verdict."""

    workload: Workload
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype | None
    shard: Shard

    def fault_in_triton(self) -> str | None:
        """Say how the kernels that have no fallback but `reference` fail on this shard, if they do."""
        return self._find_fault(self._basic_trials(), fast_paths=(), in_graphs=False)

    def build(self, graph_sizes: Sequence[int]) -> CudaKernels:
        if graph_sizes:
            fault = self._find_fault([*self._basic_trials(), trials.pieces], fast_paths=(), in_graphs=True)
            if not self._passes_everywhere("capture in CUDA graphs", fault):
                graph_sizes = ()

        in_graphs = bool(graph_sizes)
        fast_paths = self._choose_attention(in_graphs)
        for path, path_trials in self._candidates().items():
            if self._passes(path, path_trials, in_graphs):
                log.info("Using %s", path.value)
                fast_paths.add(path)
        return CudaKernels(self.device, self.dtype, self.shard, graph_sizes, fast_paths, self.cache_dtype)

    def _choose_attention(self, in_graphs: bool) -> set[FastPath]:
        if not self.workload.heads or self.cache_dtype:  # neither library reads our FP8 cache
            return set()
        heads = self.workload.heads[0]
        obstacles = {
            FastPath.FLASH_ATTN_3: flash3.obstacle(heads, self.dtype, self._capability()),
            FastPath.FLASH_ATTN_2: flash.obstacle(heads, self.dtype),
        }
        reasons = []
        for path, obstacle in obstacles.items():
            if not self.shard.all_reduce_min(not obstacle):
                reasons.append(f"{path.value} {obstacle or 'does not suit another shard'}")
            elif self._passes(path, self._attention_trials(), in_graphs):
                log.info("Attention is by %s, which is installed and suits the model", path.value)
                return {path}
            else:
                reasons.append(f"{path.value} fails its check")
        log.info("Attention is by our Triton kernels, since %s", ", and ".join(reasons))
        return set()

    def _candidates(self) -> dict[FastPath, list[Trial]]:
        """List the other fast paths that the model can use on this GPU, with their trials."""
        workload = self.workload
        capability = self._capability()
        is_bfloat16 = self.dtype == torch.bfloat16
        candidates: dict[FastPath, list[Trial]] = {}
        if workload.mixtures:
            candidates[FastPath.FUSED_ROUTING] = self._mixture_trials(FEW_ROWS)
        if workload.mixtures and is_bfloat16 and capability[0] in (9, 10):  # elsewhere it loops on the host
            candidates[FastPath.GROUPED_MM] = self._mixture_trials(grouped_mm.MIN_ROWS)
        if workload.is_quantized:
            candidates[FastPath.UNPACKED_MM] = _quantized_trials(WEIGHT_BITS, [matmul.MAX_ROWS + 1])
        if workload.is_quantized and is_bfloat16 and capability >= (8, 0):
            candidates[FastPath.INT4_MM] = _quantized_trials([4], [FEW_ROWS, int4.MAX_ROWS + 1])
        if workload.has_fp8_activations and self.dtype != torch.float32 and capability >= (8, 9):
            candidates[FastPath.SCALED_MM] = _quantized_trials([None], [1, 17])

        # Shards on different GPUs may have different candidates.
        return {path: candidates[path] for path in FastPath if self.shard.all_reduce_min(path in candidates)}

    def _basic_trials(self) -> list[Trial]:
        basic: list[Trial] = [trials.mlp, *self._attention_trials(), *self._mixture_trials(FEW_ROWS)]
        if self.workload.is_recurrent:
            basic += [partial(trials.recurrence, delta_rule) for delta_rule in (False, True)]
        if self.workload.is_quantized:
            basic += _quantized_trials(WEIGHT_BITS, [FEW_ROWS])
        return basic

    def _attention_trials(self) -> list[Trial]:
        kinds = {replace(heads, slopes=None, sinks=None): heads for heads in self.workload.heads}
        return [partial(trials.attention, heads) for heads in kinds.values()]

    def _mixture_trials(self, num_tokens: int) -> list[Trial]:
        return [partial(trials.mixture, count, routing, num_tokens) for count, routing in self.workload.mixtures]

    def _capability(self) -> tuple[int, int]:
        """Return NVIDIA's compute capability, or zeros for any other device."""
        if self.device.type != "cuda" or torch.version.hip:
            return 0, 0
        return torch.cuda.get_device_capability(self.device)

    def _passes(self, path: FastPath, path_trials: Sequence[Trial], in_graphs: bool) -> bool:
        fault = self._find_fault(path_trials, {path}, in_graphs=False)
        if in_graphs and not fault:
            fault = self._find_fault(path_trials, {path}, in_graphs=True)
        return self._passes_everywhere(path.value, fault, ADVICE.get(path, ""))

    def _find_fault(
        self, some_trials: Sequence[Trial], fast_paths: Collection[FastPath], in_graphs: bool
    ) -> str | None:
        graph_sizes = [trials.NUM_SEQUENCES] if in_graphs else []
        kernels = CudaKernels(
            self.device, self.dtype, graph_sizes=graph_sizes, fast_paths=fast_paths, cache_dtype=self.cache_dtype
        )
        fault = checks.find_fault(some_trials, kernels)
        return f"in a CUDA graph, {fault}" if fault and in_graphs else fault

    def _passes_everywhere(self, name: str, fault: str | None, advice: str = "") -> bool:
        if self.shard.all_reduce_min(not fault):
            return True
        log.warning("Not using %s, which fails its start-up check (%s)%s", name, fault or "on another shard", advice)
        return False


def _quantized_trials(weight_bits: Sequence[int | None], row_counts: Sequence[int]) -> list[Trial]:
    return [partial(trials.quantized_linear, bits, num_rows) for bits in weight_bits for num_rows in row_counts]
