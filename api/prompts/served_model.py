"""What the API knows of a model: its names, tokenizer, chat template, limits and adapters."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tokenizers import Tokenizer

from api.errors import invalid
from api.http.json import Json
from api.prompts.images.expanding import Expander, TooManyImageTokens
from api.prompts.images.marks import Marked, mark
from api.prompts.limits import TokenLimits
from api.prompts.names import public_names
from api.prompts.pooling import TextEncoder
from api.prompts.template_choice import ChatTemplates, find_template
from api.prompts.tokenizing import ImageFiles, Prompt, PromptEncoder
from common.adapters import AdapterFiles
from common.checkpoints import hub
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import ContextLength, context_length
from common.checkpoints.generation_config import GenerationConfig, load_generation_config, special_ids
from common.checkpoints.pooling import PoolingConfig, load_pooling_config
from common.checkpoints.pretrained import load_config, load_tokenizer
from common.checkpoints.reading import reading
from common.errors import StartupError
from common.generation import Task
from common.images.families import vision_of
from common.queue.keys import digest
from common.settings import ApiSettings


@dataclass(frozen=True)
class ServedModel:
    checkpoint: Checkpoint
    pool: str
    settings: ApiSettings
    pipeline_tag: str | None
    generation: GenerationConfig
    tokenizer: Any
    expander: Expander | None  # only for a model that takes images
    encoder: PromptEncoder
    templates: ChatTemplates
    limits: TokenLimits
    text_encoder: TextEncoder | None = None  # only for a model that embeds or scores
    adapters: tuple[str, ...] = ()  # those that the workers hold, once one has said
    live_adapters: Mapping[str, str] = field(default_factory=dict)  # the keys of those that were added over HTTP
    tenant_salt: str = ""  # keeps the caches of the request's tenant apart
    adapter: str | None = None  # the one that the request names
    adapter_files: AdapterFiles = field(default_factory=AdapterFiles)

    @classmethod
    def load(cls, checkpoint: Checkpoint, settings: ApiSettings, pool: str = "") -> Self:
        config = load_config(checkpoint, settings.rope_scaling, settings.rope_factor)
        tokenizer = load_tokenizer(checkpoint, config)
        tokenizer.chat_template = find_template(checkpoint, tokenizer.chat_template, settings.tokenizer_config_path)
        pooling = load_pooling_config(checkpoint, config, settings.max_total_tokens)
        vision = None if pooling else vision_of(config)
        expander = Expander(checkpoint.whole, config, vision, tokenizer) if vision else None
        special = special_ids(checkpoint, config)
        if pooling:
            context = ContextLength(total=pooling.max_length, prompt=pooling.max_length, decoder=0)
        else:
            context = context_length(config, settings.max_total_tokens)
        limits = TokenLimits(
            context=context,
            input_limit=settings.max_input_tokens or settings.max_input_length,
            vocab_size=config.get_text_config(decoder=True).vocab_size,
            num_start_tokens=len(special.start_ids),
            image_token_id=expander.token_id if expander else None,
            min_output_tokens=0 if pooling else 1,
        )
        uses_generation_config = settings.generation_config != "none" and not pooling
        return cls(
            checkpoint=checkpoint,
            pool=pool,
            settings=settings,
            pipeline_tag=hub.pipeline_tag(checkpoint.model_id) if checkpoint.commit else None,
            generation=load_generation_config(checkpoint) if uses_generation_config else GenerationConfig(),
            tokenizer=tokenizer,
            expander=expander,
            encoder=PromptEncoder(tokenizer, expander),
            templates=ChatTemplates(
                checkpoint.model_id, tokenizer, vision is not None, special.eos_ids, settings.tool_call_format
            ),
            limits=limits,
            text_encoder=_text_encoder(checkpoint, pooling, tokenizer, config.model_type) if pooling else None,
        )

    @property
    def pooling(self) -> PoolingConfig | None:
        return self.text_encoder.config if self.text_encoder else None

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else Task.GENERATE

    @property
    def id(self) -> str:
        return self.checkpoint.model_id

    @property
    def names(self) -> list[str]:
        return public_names(self.id, self.settings)

    @property
    def vocab_size(self) -> int:
        return self.limits.vocab_size

    @property
    def is_encoder_decoder(self) -> bool:
        return self.limits.num_start_tokens > 0

    @property
    def takes_images(self) -> bool:
        return self.expander is not None

    def describe_language(self) -> Json | None:
        """Say how it writes calls and thinking. The first time, this learns them."""
        if self.text_encoder or not self.templates.exist(with_tools=True):
            return None
        return self.templates.choose(with_tools=True).language.describe()

    def name_in_reply(self, requested: str | None) -> str:
        if self.adapter:
            return self.adapter
        if requested and requested in self.names:
            return requested
        return self.names[0]

    def with_workers(
        self, pool_limit: int | None, adapters: tuple[str, ...], live_adapters: Mapping[str, str] | None = None
    ) -> Self:
        """Return a copy with the token limit and the adapters of its pool."""
        live_adapters = live_adapters or {}
        limits = replace(self.limits, pool_limit=pool_limit)
        return replace(self, limits=limits, adapters=(*adapters, *live_adapters), live_adapters=live_adapters)

    @property
    def adapter_key(self) -> str | None:
        """The name by which the workers know the request's adapter."""
        return self.adapter and self.live_adapters.get(self.adapter, self.adapter)

    def cache_salt(self, requested: str | None = None) -> str | None:
        """Return the salt for all that is cached of a prompt, which no other tenant can ask for."""
        salt = self.tenant_salt + (requested or "")
        return digest(salt) if salt else None

    def with_adapter(self, name: str, files: AdapterFiles) -> Self:
        """Return the model as an adapter changes it: what the adapter's folder has replaces the base's."""
        generation = self.generation
        if files.generation_config and self.settings.generation_config != "none":
            try:
                generation = GenerationConfig.parse(files.generation_config)
            except ValueError as error:
                raise invalid(f"in the generation config of the adapter {name}, {error}") from error
        templates = replace(self.templates, adapter_files=files)
        return replace(self, adapter=name, adapter_files=files, generation=generation, templates=templates)

    def mark(self, text: str, *, markdown: bool = True) -> Marked:
        """Replace each image in a text by its mark. To a model that takes no images, all is text."""
        if self.takes_images:
            return mark(text, markdown=markdown)
        return Marked(text, [])

    def encode(self, marked: Marked, files: ImageFiles, *, add_special_tokens: bool, field: str = "inputs") -> Prompt:
        limits = self.limits
        try:
            return self.encoder.encode(marked, files, limits.max_input_tokens, add_special_tokens=add_special_tokens)
        except TooManyImageTokens as error:
            raise limits.too_long(error.count, None, field, or_more=True) from None

    def encode_raw(self, text: str, files: ImageFiles, *, add_special_tokens: bool = True) -> Prompt:
        """Tokenize a prompt that goes through no template."""
        marked = self.mark(text)
        if marked.urls:
            self.encoder.check_text_beside_images(marked.text)
        return self.encode(marked, files, add_special_tokens=add_special_tokens)


def _text_encoder(checkpoint: Checkpoint, pooling: PoolingConfig, tokenizer: Any, model_type: str) -> TextEncoder:
    if not isinstance(tokenizer.backend_tokenizer, Tokenizer):
        raise StartupError(
            f"the tokenizer of {checkpoint.model_id} is written in Python, which is served only for generating"
        )
    # E5-Mistral says only here that its inputs end with the EOS, and transformers does not look.
    adds_eos = checkpoint.with_tokenizer.settings("tokenizer_config.json").get("add_eos_token") is True
    with reading(f"the tokenizer or the chat template of {checkpoint.model_id}"):
        return TextEncoder(pooling, tokenizer, model_type, adds_eos)
