"""What Redis holds of a LoRA adapter: where to find it, and what its files say about prompting it."""

from typing import Any

from msgspec import Struct

ChatTemplate = str | dict[str, str]  # one, or several by name


class AdapterFiles(Struct, frozen=True):
    """An adapter's template, tokens and generation config. Where a field is empty, its base model's applies."""

    chat_template: ChatTemplate | None = None
    special_tokens: dict[str, str] = {}  # by the name that templates use, such as `eos_token`
    eos_ids: tuple[int, ...] = ()  # its tokenizer's end token, and those in its generation config
    generation_config: dict[str, Any] = {}


class LiveAdapter(Struct, frozen=True):
    """An adapter that was added to a running pool."""

    name: str
    key: str  # by which jobs and workers know it, since a later adapter may get its name
    source: str  # `./` and a folder in --adapter-dir, or a Hub id with its commit
    digest: str  # of its identity
    files: AdapterFiles
