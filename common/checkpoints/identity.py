"""What makes two processes serve the same model, so that they may share a pool."""

import hashlib
from contextlib import suppress
from dataclasses import replace

from common.checkpoints import hub
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.digests import digest_files
from common.checkpoints.pretrained import needs_remote_code
from common.errors import StartupError
from common.settings import Settings, WorkerSettings

SAMPLE_BYTES = 4096
NUM_SAMPLES = 64


def model_identity(checkpoint: Checkpoint, settings: Settings) -> str:
    """Name a model's files, and the settings of both APIs and workers that change its answers."""
    identity = checkpoint.identity()
    if settings.rope_scaling or settings.rope_factor:
        identity += f" with rope {settings.rope_scaling or 'linear'} {float(settings.rope_factor or 1)}"
    return identity


def worker_flags(checkpoint: Checkpoint, settings: WorkerSettings) -> dict[str, str]:
    """Return the flags that change a worker's answers but not its pool's id, apart from its precision and adapters."""
    whole = checkpoint.whole
    flags: dict[str, object] = {
        "--kv-cache-dtype": settings.kv_cache_dtype,
        "--exact-arithmetic": "true" if settings.exact_arithmetic else None,
        "--gptq-bits": settings.gptq_bits,
        "--gptq-groupsize": settings.gptq_groupsize,
    }
    if settings.weights_cache_override:
        weights = digest_files(whole.fetch_weights(settings.weights_cache_override))
        flags["--weights-cache-override"] = f"weights with the digest {weights[:32]}"
    if checkpoint.trust_remote_code and needs_remote_code(whole):
        flags["--trust-remote-code"] = "true"
    return {flag: str(value) for flag, value in flags.items() if value is not None}


def former_identities(checkpoint: Checkpoint) -> list[str]:
    """Return the identities under which version 0.1 may have stored this model's jobs."""
    identities = [_sampled_identity(checkpoint)]
    if checkpoint.is_adapter and checkpoint.settings("config.json"):
        # It took a folder with both an adapter and whole weights for the weights alone.
        identities.append(_sampled_identity(replace(checkpoint, base=None, is_adapter=False)))
    elif checkpoint.base and checkpoint.base.commit and checkpoint.base_revision:
        # It took the base's main branch, whatever revision the adapter named.
        with suppress(StartupError):  # without that branch, it could not have started here
            main_folder = hub.download(checkpoint.base.model_id, None, ["config.json"], show_progress=False)
            base_on_main = replace(checkpoint.base, commit=main_folder.name)
            identities.append(_sampled_identity(replace(checkpoint, base=base_on_main)))
    return identities


def _sampled_identity(checkpoint: Checkpoint) -> str:
    """Name a model as version 0.1 did, which hashed only samples of a folder's files."""
    base = f" on {_sampled_identity(checkpoint.base)}" if checkpoint.base else ""
    if checkpoint.commit:
        return f"{checkpoint.model_id}@{checkpoint.commit}{base}"
    digest = hashlib.sha256()
    for path in [*checkpoint.describing_files(), *checkpoint.present_weights()]:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(SAMPLE_BYTES, size // NUM_SAMPLES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest() + base
