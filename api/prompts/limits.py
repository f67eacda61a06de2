"""How many tokens a model takes and gives, and which ids it knows."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from api.errors import ContextExceeded, invalid
from api.prompts.tokenizing import Prompt
from common.checkpoints.context_length import ContextLength

# TGI generates in rounds of this many tokens, and accepts any request whose first round fits.
TGI_ROUND_TOKENS = 1024


class Truncation(NamedTuple):
    num_tokens: int  # to keep
    field: str  # the one that asked for it
    side: Literal["left", "right"] = "left"  # that is cut off


@dataclass(frozen=True)
class TokenLimits:
    """A check's `field` is the request's field that its error names."""

    context: ContextLength
    input_limit: int | None  # the operator's
    vocab_size: int
    num_start_tokens: int  # that an encoder-decoder's output follows
    image_token_id: int | None
    min_output_tokens: int = 1  # 0 if it does not generate
    pool_limit: int | None = None  # what the workers hold, once one has said

    @property
    def max_total_tokens(self) -> int:
        return min(self.context.total, self.pool_limit or self.context.total)

    @property
    def max_input_tokens(self) -> int:
        return min(
            self.input_limit or self.context.prompt, self.context.prompt, self.max_total_tokens - self.min_output_tokens
        )

    def check_token_ids(self, ids: Collection[int], field: str) -> None:
        if min(ids, default=0) < 0 or max(ids, default=0) >= self.vocab_size:
            raise invalid(f"`{field}` has a token id outside the model's vocabulary of {self.vocab_size}")

    def check_truncation(self, truncation: Truncation) -> None:
        if truncation.num_tokens > self.max_input_tokens:
            raise invalid(f"`{truncation.field}` must be <= {self.max_input_tokens}. Given: {truncation.num_tokens}")

    def too_long(self, num_tokens: int, min_room: int | None, field: str, *, or_more: bool = False) -> ContextExceeded:
        """Make the refusal of a prompt that does not fit. TGI's clients match on these messages."""
        given = f"{num_tokens} or more" if or_more else str(num_tokens)
        message = f"`inputs` must have less than {self.max_input_tokens} tokens. Given: {given}"
        if self._leaves_too_few(num_tokens, min_room):
            message = (
                f"`inputs` tokens + `max_new_tokens` must be <= {self.max_total_tokens}. "
                f"Given: {given} `inputs` tokens and {min_room} `max_new_tokens`"
            )
        return ContextExceeded(message, field, given, self.max_input_tokens, self.max_total_tokens)

    def check_length(self, num_tokens: int, min_room: int | None, field: str) -> None:
        """Refuse a prompt that is too long, or that does not leave room for `min_room` tokens of output."""
        if num_tokens > self.max_input_tokens or self._leaves_too_few(num_tokens, min_room):
            raise self.too_long(num_tokens, min_room, field)

    def truncate(self, prompt: Prompt, truncation: Truncation | None) -> Prompt:
        if truncation is None:
            return prompt
        count, field, side = truncation
        if side == "left":
            kept = prompt.ids[-count:]
            dropped = prompt.ids[:-count]
        else:
            kept = prompt.ids[:count]
            dropped = prompt.ids[count:]
        if prompt.images and self.image_token_id in dropped:
            raise invalid(f"`{field}` would cut an image: the prompt has {len(prompt.ids)} tokens")
        return Prompt(kept, prompt.images)

    def output_budget(self, prompt: list[int], max_new_tokens: int | None, field: str) -> int:
        """Check the ids of a prompt that fits, and return how many tokens may follow it."""
        if not prompt:
            raise invalid(f"`{field}` cannot be empty")
        self.check_token_ids(set(prompt) - {self.image_token_id}, field)  # Mllama's image id is past the vocabulary
        num_left = self.max_total_tokens - len(prompt)
        if self.num_start_tokens:
            num_left = min(num_left, self.context.decoder - self.num_start_tokens)
        return min(max_new_tokens or num_left, num_left)

    def _leaves_too_few(self, num_tokens: int, min_room: int | None) -> bool:
        if not min_room:
            return False
        return num_tokens + min(min_room, TGI_ROUND_TOKENS) > self.max_total_tokens
