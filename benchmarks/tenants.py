"""A light tenant's first token beside a flood, and the flood's shares: python -m benchmarks.tenants

The pool is kept busy in both cases: by the light tenant's own 16 streams, or by 48 of two other tenants.
"""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from statistics import median

from tests.support.checkpoints import SMOLLM
from tests.support.cluster import Cluster
from tests.support.http import completion, numbered_events
from tests.support.tenants import as_tenant, totals, write_keys

BATCH = 16
WARM_UP_S = 8
NUM_PROBES = 20
RANDOM = Random(0)


def first_token_s(api, num_tokens):
    body = completion(RANDOM.choices(range(100, 30_000), k=32), max_tokens=num_tokens, stream=True)
    began_at = time.perf_counter()
    with api.http.stream("POST", "/v1/completions", json=body) as response:
        arrivals = [time.perf_counter() for number, _ in numbered_events(response) if number]
    return arrivals[0] - began_at


def probe_beside(api, streams):
    """Return the light tenant's median wait, and the tokens that each busy tenant got meanwhile."""
    callers = {name: as_tenant(api, name) for name in streams}
    stopping = threading.Event()

    def keep_busy(name):
        while not stopping.is_set():
            first_token_s(callers[name], RANDOM.randint(16, 80))

    with ThreadPoolExecutor(sum(streams.values())) as threads:
        for name, count in streams.items():
            for _ in range(count):
                threads.submit(keep_busy, name)
        time.sleep(WARM_UP_S)
        before = {name: totals(callers[name], name)["output_tokens"] for name in streams}
        light = as_tenant(api, "light")
        waits_s = []
        for _ in range(NUM_PROBES):
            time.sleep(RANDOM.uniform(0.5, 1.5))
            waits_s.append(first_token_s(light, 1))
        tokens = {name: totals(callers[name], name)["output_tokens"] - before[name] for name in streams}
        stopping.set()
    return median(waits_s), tokens


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch), SMOLLM) as cluster:
        cluster.worker(threads=2, max_batch_size=BATCH)
        api = cluster.api(keys_file=write_keys(Path(scratch, "keys.toml"), light={}, three={"weight": 3}, one={}))
        own_s, _ = probe_beside(api, {"light": BATCH})
        flooded_s, tokens = probe_beside(api, {"three": 24, "one": 24})
    print(f"First token: {1000 * own_s:.0f} ms on its own busy pool, {1000 * flooded_s:.0f} ms beside the flood")
    print(f"Weights of 3 and 1 got {tokens['three']} and {tokens['one']} tokens: {tokens['three'] / tokens['one']:.2f}")
