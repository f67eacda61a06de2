"""Finds a model's chat templates, and chooses the one for a request."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from api.errors import ApiError
from api.prompts.templates import Template
from common.adapters import AdapterFiles
from common.checkpoints.adapter_files import read_chat_template
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.reading import reading
from common.errors import ErrorType
from common.setting_types import ToolCallFormat


@dataclass(frozen=True)
class ChatTemplates:
    """A model's templates, or those of the request's adapter."""

    model_id: str
    tokenizer: Any
    takes_images: bool
    eos_ids: frozenset[int]
    call_format: ToolCallFormat | Literal["auto"]
    adapter_files: AdapterFiles = field(default_factory=AdapterFiles)
    known: dict[tuple[object, ...], Template] = field(default_factory=dict)  # shared with the adapters' copies

    def exist(self, *, with_tools: bool = False) -> bool:
        return bool(self._source(with_tools=with_tools))

    def choose(self, *, with_tools: bool) -> Template:
        source = self._source(with_tools=with_tools)
        if not source:
            message = f"{self.model_id} has no chat template for `messages`: use /v1/completions"
            raise ApiError(ErrorType.TEMPLATE, message)
        files = self.adapter_files
        key = source, files.eos_ids, *files.special_tokens.items()
        if key not in self.known:
            self.known[key] = Template(
                source=source,
                model_id=self.model_id,
                tokenizer=self.tokenizer,
                takes_images=self.takes_images,
                special_tokens=self.tokenizer.special_tokens_map | files.special_tokens,
                end_tokens=self._end_tokens(),
                call_format=self.call_format,
            )
        return self.known[key]

    def _source(self, *, with_tools: bool) -> str:
        """Return a template's Jinja text. A model may have a separate one for tools."""
        stored = self.adapter_files.chat_template or self.tokenizer.chat_template
        if isinstance(stored, dict):
            stored = stored.get("tool_use" if with_tools and "tool_use" in stored else "default")
        return stored or ""

    def _end_tokens(self) -> frozenset[str]:
        ids = self.eos_ids.union(self.adapter_files.eos_ids)
        tokens = [self.tokenizer.decode([id_]) for id_ in ids if id_ < len(self.tokenizer)]
        return frozenset(filter(None, [self.tokenizer.eos_token, *tokens]))


def find_template(checkpoint: Checkpoint, from_tokenizer: Any, override: Path | None) -> Any:
    """Find one template, or several by name. Besides the tokenizer's files, it may be in a processor's."""
    if override:
        return _read_template(override) or from_tokenizer
    if checkpoint.is_adapter:
        with reading(f"the chat template of {checkpoint.model_id}"):
            return read_chat_template(checkpoint) or read_chat_template(checkpoint.whole)
    folder = checkpoint.whole.folder
    paths = [folder / "chat_template.json"]
    if not from_tokenizer:
        paths.append(folder / "processor_config.json")
    for path in filter(Path.exists, paths):
        if template := _read_template(path):
            return template
    return from_tokenizer


def _read_template(path: Path) -> Any:
    with reading(str(path)):
        template = json.loads(path.read_bytes()).get("chat_template")
        if isinstance(template, list):
            return {named["name"]: named["template"] for named in template}
        return template
