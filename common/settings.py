"""Every setting, declared once. Its flag, variable, help and line in docs/settings.md follow from here."""

import base64
import os
import socket
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from common.errors import StartupError
from common.names import split_adapter, split_revision
from common.setting_types import (
    ApiKeys,
    BatchSizes,
    LogLevel,
    Networks,
    Quantization,
    SettingsByModel,
    Several,
    ToolCallFormat,
)

LOOPBACK = "127.0.0.1"
FIRST_MODEL_SETTINGS = "lora_adapters", "draft_heads", "draft_model_id", "draft_quantize"  # unless given for another
# These may differ between models, as may all that only a worker has.
MODEL_SETTINGS = {
    *("trust_remote_code", "rope_scaling", "rope_factor", "max_total_tokens", "max_input_tokens"),
    *("generation_config", "tokenizer_config_path", "tool_call_format", "workers"),
}


def _signing_key(secret: str) -> bytes:
    """Decode a webhook secret. The key is empty if the secret is malformed."""
    try:
        return base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError:
        return b""


class Settings(BaseModel):
    """Common"""

    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid", frozen=True, defer_build=True)

    model_id: Several = ("HuggingFaceTB/SmolLM2-135M-Instruct",)
    """A Hub id, with or without `@revision`, or a folder. `serve` and `api` take several; the first is the default"""
    revision: str | None = None
    """The branch, tag or commit for a --model-id that has no `@revision`. Unset: main"""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model, if transformers has none for it"""
    rope_scaling: Literal["linear", "dynamic"] | None = None
    """How to scale the rotary positions, for a longer context. Unset: linear, if --rope-factor is given"""
    rope_factor: Annotated[float, Field(ge=1, le=1024)] | None = None
    """The factor by which --rope-scaling lengthens the context"""
    redis_url: str | None = None
    """redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://. Unset: private for `serve`, or localhost"""
    queue_partitions: Annotated[int, Field(ge=1, le=96)] = 1
    """The queues that a pool is spread over, in a Redis Cluster. A pool keeps the most that it has been given"""
    model_settings: SettingsByModel = Field(default_factory=dict)
    """Settings for single models, as JSON: `{"MODEL_ID": {"quantize": "int8"}}`. The sections of --config fill it"""
    adapter_dir: Path | None = None
    """A folder from which `POST /adapters` may load adapters. Unset: only from the Hub"""
    max_total_tokens: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a prompt and its output together. Unset: what the model and the KV cache allow"""
    graceful_termination_timeout: Annotated[float, Field(ge=0)] = 90
    """Seconds that running requests get to finish after SIGTERM"""
    log_level: LogLevel = "info"
    """How much to log"""
    json_output: bool = False
    """Log in JSON lines"""
    otlp_endpoint: str | None = None
    """Where to send traces, by OTLP over gRPC"""
    otlp_service_name: str = "text-generation-inference.router"
    """The service's name in traces"""
    huggingface_hub_cache: Path | None = None
    """The folder for downloads. Unset: the default of the Hub's client"""
    disable_grammar_support: bool = False
    """Refuse requests with grammars or tools, which makes the start a little quicker"""

    @property
    def models(self) -> list[tuple[str, str | None]]:
        """Each model's id and revision."""
        return [(model_id, revision or self.revision) for model_id, revision in map(split_revision, self.model_id)]

    def for_model(self, model_id: str) -> Self:
        """Return the settings with those that are given for one model alone."""
        fields = type(self).model_fields
        own = {name: value for name, value in self.model_settings.get(model_id, {}).items() if name in fields}
        return self.model_validate(dict(self) | own) if own else self

    @field_validator("model_settings")
    @classmethod
    def _check_model_settings(cls, by_model: SettingsByModel) -> SettingsByModel:
        allowed = MODEL_SETTINGS | (WorkerSettings.model_fields.keys() - Settings.model_fields.keys())
        for model_id, settings in by_model.items():
            if others := settings.keys() - allowed:
                raise ValueError(f"{min(others)} cannot be set for {model_id} alone")
        return by_model

    @model_validator(mode="after")
    def _name_each_model_once(self) -> Self:
        ids = [model_id for model_id, _ in self.models]
        if not all(ids) or not ids:
            raise ValueError("--model-id is empty: give a Hub id or a folder")
        if len(set(ids)) < len(ids):
            raise ValueError("--model-id names a model twice: give each revision an API of its own")
        return self


class ApiSettings(Settings):
    """API"""

    hostname: str = LOOPBACK
    """The address to listen on"""
    port: Annotated[int, Field(ge=1, le=65535)] = 3000
    """The port to listen on"""
    max_input_tokens: PositiveInt | None = None
    """The most tokens in a prompt. Unset: one less than the total"""
    max_input_length: PositiveInt | None = None
    """The old name of --max-input-tokens"""
    api_key: ApiKeys = ()
    """A key that every route needs, except health, metrics, the web page and the API's documentation. Takes several"""
    keys_file: Path | None = None
    """A TOML file of tenants, with their keys, weights and limits. It is read again when it changes"""
    cors_allow_origin: Several = ("*",)
    """An origin whose pages may call the API. Takes several. `*` may not list jobs or files without --api-key"""
    behind_tunnel: bool = False
    """Treat no caller as local, so that listing jobs or files needs --api-key. --ngrok implies it"""
    disable_ui: bool = False
    """Turn off /ui, and /pool, which lists the recent jobs and batch jobs"""
    served_model_name: Several = ()
    """Another name by which requests may ask for the first model, or `NAME=MODEL_ID` for another. Takes several"""
    generation_config: Literal["auto", "none"] = "auto"
    """With none, ignore a model's generation_config.json, apart from its start and end tokens"""
    tokenizer_config_path: Path | None = None
    """A tokenizer_config.json whose chat template replaces the model's"""
    tool_call_format: Literal["auto", ToolCallFormat] = "auto"
    """The syntax in which a model's tool calls are constrained and parsed. With auto, it is learnt from the template"""
    max_best_of: PositiveInt = 2
    """The largest `best_of` in a request"""
    watermark_gamma: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of tokens that a watermark favours"""
    watermark_delta: Annotated[float, Field(ge=0, le=100)] = 2.0
    """What a watermark adds to the logits of the tokens that it favours"""
    compute_type: Annotated[str, Field(pattern="^[ -~]+$")] = "gpu+optimized"
    """The value of the `x-compute-type` header"""
    aip_predict_route: Annotated[str, Field(pattern="^/")] | None = None
    """Another path for /vertex"""
    aip_health_route: Annotated[str, Field(pattern="^/")] | None = None
    """Another path for /health"""
    max_concurrent_requests: PositiveInt = 128
    """Interactive sequences that a tenant may have queued or running for each live worker; more get a 429"""
    max_client_batch_size: PositiveInt = 128
    """The most sequences in one request: prompts times choices"""
    max_stop_sequences: Annotated[int, Field(ge=0)] = 64
    """The most stop strings in a request"""
    max_top_n_tokens: Annotated[int, Field(ge=0)] = 20
    """The most alternatives that a request may ask for with each token, as by `top_n_tokens` or `top_logprobs`"""
    payload_limit: PositiveInt = 4_000_000
    """The most bytes in a request's body or a batch job's line, apart from its images"""
    max_images: Annotated[int, Field(ge=0)] = 16
    """The most images in a request"""
    max_image_fetch_size: PositiveInt = 64_000_000
    """The most bytes of images in a request, fetched or in `data:` URLs, counted once for each of its sequences"""
    max_image_pixels: PositiveInt = 1_000_000_000
    """The most pixels in a request's images together"""
    max_pixels_per_image: PositiveInt = 250_000_000
    """The most pixels in one image. One with over 50 million is reduced before the model's processor gets it"""
    image_fetch_timeout: PositiveFloat = 10
    """Seconds for fetching all of a request's images"""
    validation_workers: PositiveInt = 2
    """The number of threads that tokenize prompts"""
    queue_timeout: PositiveFloat = 120
    """Seconds that a direct request may wait for a worker before it gets a 503"""
    job_ttl: PositiveInt = 86_400
    """Seconds that a submitted job is kept after it ends, and waits for a model that is no longer served"""
    max_background_jobs: PositiveInt = 200_000
    """Background sequences that a tenant may have queued or running for a model; more get a 429"""
    max_job_bytes: PositiveInt = 2**30
    """The bytes that a model's jobs and direct requests may take in Redis, finished ones included; more get a 429"""
    max_file_bytes: PositiveInt = 2**30
    """The bytes that files may take in Redis; an upload beyond that is refused"""
    webhook_secret: str | None = None
    """The secret that signs webhooks: `whsec_` and 24 or more random bytes in base64. Unset: webhooks are refused"""
    allow_network: Networks = ()
    """A private network that webhooks may go to and images come from, such as 10.0.0.0/8. Takes several"""

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.keys_file)

    @property
    def served_names(self) -> dict[str, str]:
        """The model's id for each name in --served-model-name."""
        first_id, _ = self.models[0]
        model_ids = {}
        for entry in self.served_model_name:
            name, _, model = entry.partition("=")
            model_id, _ = split_revision(model)
            model_ids[name] = model_id or first_id
        return model_ids

    @model_validator(mode="after")
    def _check_served_names(self) -> Self:
        model_ids = [model_id for model_id, _ in self.models]
        for name, model_id in self.served_names.items():
            if model_id not in model_ids:
                raise ValueError(f"--served-model-name gives a name to {model_id}, which is not a --model-id")
            is_another_model = name in model_ids and name != model_id
            if not name or is_another_model:
                raise ValueError("--served-model-name is empty, or is the id of another model")
        if len(self.served_names) < len(self.served_model_name):
            raise ValueError("--served-model-name gives a name twice")
        return self

    @field_validator("webhook_secret")
    @classmethod
    def _check_secret(cls, secret: str | None) -> str | None:
        if secret is not None and len(_signing_key(secret)) < 24:
            raise ValueError("it should be whsec_ and the output of `openssl rand -base64 32`")
        return secret

    @field_validator("hostname")
    @classmethod
    def _ignore_machine_name(cls, hostname: str) -> str:
        """Keep to the loopback address if HOSTNAME only names the machine, as shells and containers have it do."""
        is_machine_name = hostname == socket.gethostname() == os.environ.get("HOSTNAME")
        return LOOPBACK if is_machine_name else hostname

    @model_validator(mode="after")
    def _check_input_limit(self) -> Self:
        if self.max_input_tokens and self.max_input_length:
            raise ValueError("--max-input-length is the old name of --max-input-tokens: give only one")
        max_input_tokens = self.max_input_tokens or self.max_input_length or 0
        if self.max_total_tokens and max_input_tokens >= self.max_total_tokens:
            raise ValueError("--max-input-tokens must be less than --max-total-tokens")
        return self


class WorkerSettings(Settings):
    """Worker"""

    device: str | None = None
    """A torch device, such as cpu, cuda:1, mps or xpu. Unset: the best one present, but cpu on a Mac"""
    kernels: Literal["cpu", "cuda", "reference"] | None = None
    """The kernels that run the model. Unset: cpu or cuda on those devices, else reference"""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """The precision of the weights. Unset: the checkpoint's, but bfloat16 for float32 on a GPU"""
    quantize: Quantization | None = None
    """Quantize the weights while loading them. A checkpoint that is already quantized needs no flag"""
    gptq_bits: PositiveInt | None = None
    """The bits per weight of a GPTQ checkpoint whose config does not give them"""
    gptq_groupsize: int | None = None
    """The group size of a GPTQ checkpoint whose config does not give it; -1 for whole rows"""
    kv_cache_dtype: Literal["float32", "int16", "int8", "fp8_e4m3fn", "fp8_e5m2"] | None = None
    """The KV cache's type. fp8 is for GPUs, and the rest for CPUs. Unset: the activations', or int16 on a CPU"""
    exact_arithmetic: bool = False
    """On a CPU, keep bfloat16 weights exact, and activations and the KV cache more precise. Slower"""
    lora_adapters: Several = ()
    """LoRA adapters, with commas between: `name=folder`, `name=hub-id` or `hub-id`, which may have `@revision`"""
    draft_heads: str | None = None
    """A Medusa or MLP-speculator checkpoint for the model. As --model-id, such a checkpoint loads its base too"""
    draft_model_id: str | None = None
    """A small model with the same tokenizer that drafts for the served one, named as by --model-id"""
    draft_quantize: Literal["int8", "int4", "fp8"] | None = None
    """Quantize the draft model's weights while loading them. --quantize does not apply to it"""
    speculate: Annotated[int, Field(ge=0, le=64)] | None = None
    """The most drafts for a sequence in a step. The output stays the same. Unset: one a head, or 4 by a draft model"""
    threads: PositiveInt | None = None
    """CPU threads, which `serve` divides among its workers. Unset: one for each usable physical core"""
    max_batch_size: PositiveInt | None = None
    """The most sequences that a worker runs at once. Unset: 128, or on a GPU 256, and 512 if it has over 40 GB"""
    max_batch_prefill_tokens: PositiveInt | None = None
    """The most prompt tokens prefilled in one step. Unset: 4096, or on a CPU 192, and fewer beside streams"""
    max_batch_background_tokens: PositiveInt | None = None
    """The most background tokens in a step that also has a few interactive ones. Unset: 2 on a CPU, else 32"""
    max_batch_total_tokens: PositiveInt | None = None
    """The tokens that a worker's KV cache holds. Unset: sized from free memory"""
    cache_memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of free memory for the KV cache, divided among the workers of `serve`. Unset: 0.25, or 0.9 on a GPU"""
    cuda_memory_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a GPU's memory that a worker may use"""
    cuda_graphs: BatchSizes = None
    """Batch sizes to capture as CUDA graphs, with commas between; 0 for none. Unset: 21 sizes from 1 to 512"""
    num_shard: PositiveInt | None = None
    """Tensor-parallel processes for each worker, each on its own GPU or on the CPU. Unset: 1"""
    sharded: bool | None = None
    """With true and no --num-shard, shard the model over all GPUs"""
    gpu_lock_dir: Path | None = None
    """A folder of lock files, through which workers each take GPUs that no other has. It overrides --device"""
    prefix_caching: bool = True
    """Reuse the KV cache of prompts that start with the same tokens"""
    kv_store: Path | None = None
    """A folder that keeps the prefix cache across restarts, for all workers that see it. It holds users' prompts"""
    kv_store_bytes: PositiveInt = 10 * 2**30
    """The bytes that --kv-store may take. The chunks that were used least recently are deleted first"""
    disable_custom_kernels: bool = False
    """The same as --kernels reference"""
    health_file: Path | None = None
    """A file for probes, which the worker touches every second while it is ready and its engine is not stuck"""
    weights_cache_override: Path | None = None
    """A folder that already holds the model's weight files"""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        cache_tokens = self.max_batch_total_tokens
        if cache_tokens and cache_tokens < (self.max_total_tokens or 2):
            raise ValueError("--max-batch-total-tokens must be at least --max-total-tokens")
        if cache_tokens and cache_tokens < (self.max_batch_prefill_tokens or 0):
            raise ValueError("--max-batch-total-tokens must be at least --max-batch-prefill-tokens")
        if self.sharded is not None and self.num_shard and self.sharded != (self.num_shard > 1):
            raise ValueError("--sharded contradicts --num-shard: give only one")
        if self.draft_model_id and self.draft_heads:
            raise ValueError("--draft-model-id and --draft-heads are two sources of drafts: give only one")
        if self.draft_quantize and not self.draft_model_id:
            raise ValueError("--draft-quantize needs --draft-model-id")
        if self.kv_store and not self.prefix_caching:
            raise ValueError("--kv-store extends the prefix cache: leave out --prefix-caching false")
        names = [name for name, *_ in self.adapters]
        usable_names = set(names) - {"", "tgi", "dummy", *self.model_id}
        if len(usable_names) < len(names):
            raise ValueError("--lora-adapters needs a name for each that no other adapter or model has")
        return self

    @property
    def adapters(self) -> list[tuple[str, str, str | None]]:
        """Each adapter's name, Hub id or folder, and revision."""
        return [split_adapter(entry) for given in self.lora_adapters for entry in given.split(",")]

    @property
    def may_use_gpus(self) -> bool:
        return self.device in (None, "cuda")

    def num_shards(self, num_gpus: int) -> int:
        """Return how many tensor-parallel processes each worker has."""
        if self.num_shard:
            return self.num_shard
        if self.sharded and num_gpus < 2:
            raise StartupError(f"--sharded true needs 2 GPUs or more, and found {num_gpus}: give --num-shard instead")
        return num_gpus if self.sharded else 1

    def cache_share(self, on_cpu: bool) -> float:
        """Return the share of free memory for the KV cache."""
        default = 0.25 if on_cpu else 0.9  # modest on a CPU, where scaled containers all see the same free memory
        return self.cache_memory_fraction or default


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "tokenmill")


class ServeSettings(WorkerSettings, ApiSettings):
    """Serve"""

    workers: PositiveInt = 1
    """Worker processes for each model"""
    data_dir: Path = Field(default_factory=_default_data_dir)
    """Where the private Redis keeps its files. Unset: ~/.local/share/tokenmill"""
    ngrok: bool = False
    """Open a public tunnel to the API. Needs the `ngrok` extra"""
    ngrok_authtoken: str | None = None
    """The ngrok account's token"""
    ngrok_edge: str | None = None
    """The ngrok edge to attach the tunnel to. Unset: an address that ngrok chooses"""

    @field_serializer("behind_tunnel")
    def _tell_api_of_tunnel(self, behind_tunnel: bool) -> bool:
        """Pass --ngrok on as --behind-tunnel: the API gets these settings as variables, and takes no --ngrok."""
        return behind_tunnel or self.ngrok
