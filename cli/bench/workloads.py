"""The loads that are put on a server."""

import random
from itertools import accumulate
from typing import Any, NamedTuple

# In common vocabularies each is one token, with the space before it.
WORDS = """
river stone bread wheel grain field winter summer morning evening bridge road market village garden window table chair
paper letter music light shadow forest island mountain horse bird fish tree flower rain snow wind fire earth glass iron
gold salt sugar milk coffee train ship engine clock door wall floor kitchen doctor teacher farmer king song dream voice
""".split()  # noqa: SIM905
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0}


class Workload(NamedTuple):
    clients: int  # each sends its next request when the last has ended
    requests: int
    prompt_tokens: int
    new_tokens: int
    sampled: bool
    shared_tokens: int = 0  # before each prompt
    rate: float | None = None  # instead of clients: requests a second, arriving at random
    prompt: str | None = None  # instead of random words
    texts: int = 0  # in a request to embed or rerank. Their lengths vary around `prompt_tokens`

    def bodies(self) -> list[dict[str, Any]]:
        """Make a run's requests. They are new each time, so that no run finds another's prompts in a cache."""
        if self.texts:
            return [{"texts": self._mixed_texts()} for _ in range(self.requests)]
        shared = _words(self.shared_tokens)
        sampling = SAMPLED if self.sampled else {"temperature": 0}
        fields = {"max_tokens": self.new_tokens, "ignore_eos": True} | sampling
        prompts = [self.prompt or _words(self.prompt_tokens) for _ in range(self.requests)]
        return [{"prompt": shared + prompt} | fields for prompt in prompts]

    def _mixed_texts(self) -> list[str]:
        lengths = [random.randint(1, 2 * self.prompt_tokens - 1) for _ in range(self.texts)]
        return [self.prompt or _words(length) for length in lengths]

    def arrivals_s(self) -> list[float]:
        """Return when each request is due: a Poisson process, the same for every server, scaled to the exact rate."""
        if not self.rate:
            return [0.0] * self.requests
        generator = random.Random(0)
        span_s = (self.requests - 1) / self.rate
        gaps = [generator.expovariate(1) for _ in range(self.requests - 1)]
        scale = span_s / (sum(gaps) or 1)
        return [scale * total for total in accumulate(gaps, initial=0.0)]


def _words(count: int) -> str:
    return "".join(f" {word}" for word in random.choices(WORDS, k=count))


GENERATING_WORKLOADS = {
    "single": Workload(clients=1, requests=3, prompt_tokens=32, new_tokens=128, sampled=False),
    "busy": Workload(clients=16, requests=32, prompt_tokens=96, new_tokens=96, sampled=True),
    "long": Workload(clients=2, requests=4, prompt_tokens=1024, new_tokens=16, sampled=False),
    "prefix": Workload(clients=8, requests=24, prompt_tokens=24, new_tokens=24, sampled=True, shared_tokens=768),
}
POOLING_WORKLOADS = {
    "query": Workload(clients=1, requests=100, prompt_tokens=8, new_tokens=0, sampled=False, texts=1),
    "documents": Workload(clients=4, requests=16, prompt_tokens=64, new_tokens=0, sampled=False, texts=32),
}
WORKLOADS = GENERATING_WORKLOADS | POOLING_WORKLOADS
