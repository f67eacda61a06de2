"""What the API knows of a model: how to tokenize for it, and how much it takes."""

from dataclasses import dataclass
from typing import Any

from api.errors import ApiError, invalid
from common.checkpoint import Checkpoint
from common.errors import ErrorType, first_line
from common.pretrained import load_config, load_tokenizer, max_total_tokens
from common.queue.keys import pool_id
from common.settings import ApiSettings

# TGI generates in rounds of this many tokens, and accepts any request whose first round fits.
TGI_ROUND_TOKENS = 1024


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    pool: str
    settings: ApiSettings
    tokenizer: Any
    pipeline_tag: str | None
    vocab_size: int
    own_limit: int
    pool_limit: int | None = None  # what the workers hold, once one has said

    @classmethod
    def load(cls, checkpoint: Checkpoint, settings: ApiSettings) -> "Model":
        config = load_config(checkpoint)
        return cls(
            checkpoint=checkpoint,
            pool=pool_id(checkpoint.identity()),
            settings=settings,
            tokenizer=load_tokenizer(checkpoint),
            pipeline_tag=checkpoint.pipeline_tag(),
            vocab_size=config.vocab_size,
            own_limit=max_total_tokens(config, settings.max_total_tokens),
        )

    @property
    def id(self) -> str:
        return self.checkpoint.model_id

    @property
    def max_total_tokens(self) -> int:
        return min(self.own_limit, self.pool_limit or self.own_limit)

    @property
    def max_input_tokens(self) -> int:
        return min(self.settings.max_input_tokens or self.max_total_tokens, self.max_total_tokens - 1)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not text:
            return []  # not even a BOS, so that it is refused
        # Unlike `encode`, this lets go of the GIL.
        (encoding,) = self.tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        """A last message from the assistant is continued."""
        if not self.tokenizer.chat_template:
            raise ApiError(ErrorType.TEMPLATE, f"{self.id} has no chat template for `messages`: use /v1/completions")
        continuing = messages[-1]["role"] == "assistant" and bool(messages[-1]["content"].strip())
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=not continuing, continue_final_message=continuing
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(ErrorType.TEMPLATE, f"The chat template refused `messages`: {first_line(error)}") from error

    def output_budget(self, prompt: list[int], max_new_tokens: int | None, field: str) -> int:
        """Check a prompt, and say how many tokens may follow it. Callers match on these messages."""
        if not prompt:
            raise invalid(f"`{field}` cannot be empty")
        left = self.max_total_tokens - len(prompt)
        if max_new_tokens and min(max_new_tokens, TGI_ROUND_TOKENS) > left:
            raise invalid(
                f"`inputs` tokens + `max_new_tokens` must be <= {self.max_total_tokens}. "
                f"Given: {len(prompt)} `inputs` tokens and {max_new_tokens} `max_new_tokens`"
            )
        if len(prompt) > self.max_input_tokens:
            raise invalid(f"`inputs` must have less than {self.max_input_tokens} tokens. Given: {len(prompt)}")
        if min(prompt) < 0 or max(prompt) >= self.vocab_size:
            raise invalid(f"`{field}` has a token id outside the model's vocabulary of {self.vocab_size}")
        return min(max_new_tokens or left, left)
