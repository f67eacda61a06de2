"""Loads --draft-model-id, with a small KV cache of its own."""

from dataclasses import replace

from tokenizers import Tokenizer

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import context_length
from common.checkpoints.pooling import load_pooling_config
from common.checkpoints.pretrained import load_config, load_tokenizer
from common.errors import StartupError
from common.names import split_revision
from common.settings import WorkerSettings
from worker.loading.cache_size import capacity_without_cache
from worker.loading.decoder import DecoderSource, build_decoder
from worker.loading.options import Options
from worker.loading.sources import open_model, spec_of
from worker.models.decoder import Decoder
from worker.models.spec.model import NotOnDecoder

DEFAULT_NUM_DRAFTS = 4
MAX_CONTEXT = 2048
MAX_SEQUENCES = 16
# What it reads of a prompt between two steps of the served model, whose streams wait meanwhile.
PREFILL_TOKENS_ON_CPU = 64
PREFILL_TOKENS_ON_GPU = 512
SERVED_MODEL_S_SETTINGS = "weights_cache_override", "gptq_bits", "gptq_groupsize"


def load_draft_decoder(name: str, tokenizer: Tokenizer, settings: WorkerSettings, options: Options) -> Decoder:
    """Load a draft model whole, on the first device. `tokenizer` and `options` are the served model's."""
    try:
        checkpoint = Checkpoint.find(*split_revision(name))
        config = load_config(checkpoint)
        if load_pooling_config(checkpoint, config):
            raise StartupError("it does not generate text")
        _check_same_tokens(load_tokenizer(checkpoint, config).backend_tokenizer, tokenizer)
        weights = open_model(checkpoint, settings.model_copy(update=dict.fromkeys(SERVED_MODEL_S_SETTINGS)))
        context = min(MAX_CONTEXT, context_length(config, None).total)
        spec = spec_of(config, weights)
        source = DecoderSource(f"the draft model {checkpoint.model_id}", spec, weights, context, tokenizer=tokenizer)
        return build_decoder(source, _draft_options(options, context, settings.draft_quantize))
    except NotOnDecoder as obstacle:
        raise StartupError(f"--draft-model-id {name} needs our decoder, which lacks {obstacle}") from obstacle
    except StartupError as error:
        # The advice is worded for the served model.
        cause = str(error).replace("--model-id", "--draft-model-id").replace("--quantize", "--draft-quantize")
        raise StartupError(f"--draft-model-id {name} cannot be used: {cause}") from error


def with_room_for(draft: Decoder, options: Options) -> Options:
    """Keep memory free for a draft model's cache, which on a CPU becomes resident only as it is used."""
    if options.device.type != "cpu":
        return options
    cache_bytes = sum(cache.nbytes for cache in draft.memory.caches.values())
    return replace(options, reserved_bytes=options.reserved_bytes + cache_bytes)


def _draft_options(served: Options, context: int, quantize: str | None) -> Options:
    max_drafting_step = capacity_without_cache(served, page_size=1, context=context).max_drafting_step
    max_sequences = min(MAX_SEQUENCES, served.max_batch_size, max_drafting_step // 2)  # a token and a draft for each
    return replace(
        served,
        quantize=quantize,
        num_shard=1,
        max_batch_size=max_sequences,
        max_batch_prefill_tokens=PREFILL_TOKENS_ON_CPU if served.device.type == "cpu" else PREFILL_TOKENS_ON_GPU,
        max_total_tokens=None,
        max_batch_total_tokens=max_sequences * context,
    )


def _check_same_tokens(draft: Tokenizer, served: Tokenizer) -> None:
    """Refuse a tokenizer in which an id means other text. Special tokens may differ, as within many families."""
    added_ids = {*draft.get_added_tokens_decoder(), *served.get_added_tokens_decoder()}
    for id_ in range(min(draft.get_vocab_size(), served.get_vocab_size())):
        if id_ not in added_ids and draft.id_to_token(id_) != served.id_to_token(id_):
            raise StartupError(
                f"its tokenizer is not the served model's (token {id_} is {draft.id_to_token(id_)!r}, and not "
                f"{served.id_to_token(id_)!r}): choose a draft model of the same family"
            )
