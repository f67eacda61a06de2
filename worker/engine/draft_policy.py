"""Decides when a draft model is worth running: a draft must be likelier to be accepted than it is costly.

Costs are in steps of the served model, so they compare with chances directly. An accepted draft saves one step.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median

NUM_TIMES = 9
UNMEASURED_PASS_COST = 0.25
MAX_PASS_COST = 0.5  # so that no run of slow passes turns off drafts that nearly always hit
FULL_STEP_COST = 0.75  # what a step costs more when drafts fill it to its limit
LIKELY_SPEED_UP = 1.25

# The averages with which a sequence starts, and the weight that each draft has in them.
FIRST_MISS_RATE = 0.3
FIRST_DOUBT = 0.4
WEIGHT = 1 / 16
MIN_DOUBT = 1e-3
MIN_PAUSE_TOKENS = 32
MAX_PAUSE_TOKENS = 1024


class DraftCosts:
    """What drafting takes on this machine, by the recent times of both models."""

    def __init__(self, max_drafting_step: int) -> None:
        self.pass_times_s: deque[float] = deque(maxlen=NUM_TIMES)  # of the draft model
        self.step_times_s: deque[float] = deque(maxlen=NUM_TIMES)  # of the served one
        self._row_cost = FULL_STEP_COST / max_drafting_step

    def of_one_draft(self, num_sequences: int) -> float:
        """Return the cost of making and verifying one more draft for each of some sequences."""
        pass_cost = UNMEASURED_PASS_COST
        if len(self.pass_times_s) == len(self.step_times_s) == NUM_TIMES:
            pass_cost = min(MAX_PASS_COST, median(self.pass_times_s) / median(self.step_times_s))
        return pass_cost + num_sequences * self._row_cost


class DraftRecord:
    """How one sequence's drafts have fared. A draft's doubt is the probability that its model gave to other tokens."""

    def __init__(self) -> None:
        self._miss_rate = FIRST_MISS_RATE
        self._doubt = FIRST_DOUBT
        self._paused_until = 0  # a length of the sequence
        self._next_pause = MIN_PAUSE_TOKENS

    def learn(self, doubts: Sequence[float], num_hits: int) -> None:
        """Take in some drafts, of which the first `num_hits` were right. Those after a miss say nothing."""
        for index, doubt in enumerate(doubts[: num_hits + 1]):
            is_miss = index == num_hits
            self._miss_rate += WEIGHT * (is_miss - self._miss_rate)
            self._doubt += WEIGHT * (doubt - self._doubt)

    def pause_if_losing(self, length: int, cost: float) -> None:
        """Stop drafting for a while, and then start afresh. Each pause is twice as long as the last."""
        if 1 - self._miss_rate <= cost:
            self._paused_until = length + self._next_pause
            self._next_pause = min(2 * self._next_pause, MAX_PAUSE_TOKENS)
            self._miss_rate = FIRST_MISS_RATE
            self._doubt = FIRST_DOUBT

    def wants_first_draft(self, length: int, cost: float) -> bool:
        return length >= self._paused_until and 1 - self._miss_rate > cost

    def wants_another_draft(self, doubts: Sequence[float], cost: float) -> bool:
        """Say whether one more pays after drafts with these doubts. It counts only if they are all accepted."""
        misses_per_doubt = self._miss_rate / max(self._doubt, MIN_DOUBT)
        chance = 1 - self._miss_rate
        for doubt in doubts:
            chance *= max(0, 1 - misses_per_doubt * doubt)
        # Its time could also go to the next step, which has drafts of its own.
        return chance > cost * LIKELY_SPEED_UP
