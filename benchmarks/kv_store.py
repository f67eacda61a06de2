"""The first token of a 4,000-token prompt after a worker's restart: python -m benchmarks.kv_store [ROUNDS] [MODEL]

Each round has a new prompt. One worker computes it and stops, and the next reads it from the store. The files are
dropped from the system's page cache in between, so that they come from the disk.
"""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.checkpoints import SMOLLM
from tests.support.cluster import Cluster
from tests.support.http import completion, numbered_events

PROMPT_TOKENS = 4000


def ask(api, prompt):
    """Return the seconds to the first token, and the text."""
    pieces = []
    began = time.perf_counter()
    with api.http.stream("POST", "/v1/completions", json=completion(prompt, stream=True), timeout=600) as response:
        for _, event in numbered_events(response):
            if isinstance(event, dict):
                pieces.append((time.perf_counter() - began, event["choices"][0]["text"]))
    return pieces[0][0], "".join(text for _, text in pieces)


def ask_a_new_worker(cluster, api, store, prompt):
    worker = cluster.worker(threads=None, kv_store=store, max_batch_total_tokens=2 * PROMPT_TOKENS)
    result = ask(api, prompt)
    worker.signal(signal.SIGTERM)
    worker.wait()
    return result


def drop_from_page_cache(store):
    for path in store.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(rounds="3", model=SMOLLM):
    ratios = []
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch), model) as cluster:
        store = Path(scratch, "store")
        api = cluster.api()
        for _ in range(int(rounds)):
            prompt = random.choices(range(100, 30_000), k=PROMPT_TOKENS)
            computed_s, text = ask_a_new_worker(cluster, api, store, prompt)
            drop_from_page_cache(store)
            stored_s, text_again = ask_a_new_worker(cluster, api, store, prompt)
            assert text_again == text, "the store changed the text"
            ratios.append(computed_s / stored_s)
            print(f"Computed in {computed_s:.2f} s, from the store in {stored_s:.2f} s: {ratios[-1]:.1f}×, same text")
        megabytes = sum(path.stat().st_size for path in store.iterdir()) / len(ratios) / 1e6
    print(f"The median is {median(ratios):.1f}×. A prompt takes {megabytes:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
