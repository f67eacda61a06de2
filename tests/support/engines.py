"""Engines and models in the test's own process."""

from common.checkpoint import Checkpoint
from common.settings import WorkerSettings
from worker.loading import load


def load_engine(model_id, **settings):
    settings = {"device": "cpu", "threads": 2, "max_batch_total_tokens": 4096} | settings
    return load(Checkpoint.find(str(model_id)), WorkerSettings(**settings)).engine


def run_all(engine, requests, also=()):
    """The tokens of each of `requests`, a dict by id, and of those that were `also` added before."""
    for id_, request in requests.items():
        assert engine.add(id_, request) is None
    outputs = {id_: [] for id_ in (*requests, *also)}
    while len(engine):
        for id_, token in engine.step():
            outputs[id_].append(token)
    return outputs
