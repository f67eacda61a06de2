"""Engines and models in the test's own process."""

from common.checkpoint import Checkpoint
from common.settings import WorkerSettings
from worker.loading import load


def load_engine(model_id, **settings):
    settings = {"device": "cpu", "threads": 2, "max_batch_total_tokens": 4096} | settings
    return load(Checkpoint.find(str(model_id)), WorkerSettings(**settings)).engine
