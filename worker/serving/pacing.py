"""Sizes a CPU's steps by time, so that streams keep their pace while prompts are read."""

from collections import deque
from statistics import median

from common.generation import StepReport
from worker.engine.scheduler import MIN_PACED_CHUNK

TARGET_STEP_S = 0.04
NUM_STEPS = 5  # whose median counts, so that one stall changes nothing
TOKENS_MULTIPLE = 12  # whole tiles of the kernels, and few shapes of step for them to record


class Pacer:
    def __init__(self) -> None:
        self._token_times_s: deque[float] = deque(maxlen=NUM_STEPS)

    def record(self, step: StepReport) -> None:
        # A smaller step waits for memory, and says little about what more tokens would cost.
        if step.method == "prefill" and step.num_tokens >= MIN_PACED_CHUNK:
            self._token_times_s.append(step.forward_s / step.num_tokens)

    @property
    def step_tokens(self) -> int:
        """The number of tokens that a step can compute in the target time. It is 0 until that is known."""
        if not self._token_times_s:
            return 0
        return round(TARGET_STEP_S / median(self._token_times_s) / TOKENS_MULTIPLE) * TOKENS_MULTIPLE
