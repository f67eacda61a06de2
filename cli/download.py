"""`tokenmill download`: after it, a server starts with no network."""

from common.checkpoint import Checkpoint
from common.settings import WorkerSettings
from worker.weights.pickles import as_safetensors


def run_download(settings: WorkerSettings) -> None:
    for model in settings.models:
        checkpoint = Checkpoint.find(*model, settings.trust_remote_code)
        files = as_safetensors(checkpoint.fetch_weights())
        name = f"{checkpoint.model_id}@{checkpoint.commit}" if checkpoint.commit else checkpoint.model_id
        print(f"{name}: {sum(file.stat().st_size for file in files) / 1e6:,.0f} MB of weights in {files[0].parent}")
