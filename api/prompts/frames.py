"""The tokens that a model which embeds or scores wants around a text, or around a pair."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from common.checkpoints.pooling import PairTemplate
from common.errors import StartupError

QUERY = "\ue000"  # these stand for the texts in a template
DOCUMENT = "\ue001"
QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Frame(NamedTuple):
    """An input is `before`, the first text, `between`, any second text, and `after`. Truncation never cuts these."""

    before: list[int]
    between: list[int]
    after: list[int]
    marks_second: bool = False  # its tokens, and those after it, are of type 1
    # A template's own words are tokenized with the texts beside them, since a token may span both.
    before_first: str = ""
    after_first: str = ""
    before_second: str = ""

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def tokenizer_frame(tokenizer: Any, *, is_pair: bool, adds_eos: bool = False) -> Frame:
    """Learn the special tokens that a tokenizer adds. With `adds_eos`, they end with its EOS whatever it does."""
    backend = tokenizer.backend_tokenizer
    (encoding,) = backend.encode_batch([("a", "b") if is_pair else "a"])
    ids = encoding.ids
    first = _span_of(encoding.sequence_ids, 0)
    last = _span_of(encoding.sequence_ids, 1) if is_pair else first
    after = ids[last.stop :]
    eos_id = tokenizer.eos_token_id
    if adds_eos and eos_id is not None and after[-1:] != [eos_id]:
        after.append(eos_id)
    marks_second = "token_type_ids" in tokenizer.model_input_names and encoding.type_ids[last.start] == 1
    return Frame(ids[: first.start], ids[first.stop : last.start], after, marks_second)


def template_frame(tokenizer: Any, template: PairTemplate, model_type: str, instruction: str) -> Frame:
    """Learn the prompt in which a language model is asked whether a document suits a query."""
    prompt = _render(tokenizer, template, instruction) if tokenizer.chat_template else ""
    if DOCUMENT not in prompt and model_type == "qwen3":  # its rerankers came with the template of its chat models
        prompt = QWEN3_PROMPT.format(instruction=instruction or QWEN3_INSTRUCTION, query=QUERY, document=DOCUMENT)
    before, _, rest = prompt.partition(QUERY)
    between, found_both, after = rest.partition(DOCUMENT)
    special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if not found_both or any(token in between for token in special_tokens):
        raise StartupError("the reranker's chat template must put a `query` and then a `document` into one turn")

    def encode(text: str) -> list[int]:
        return list(tokenizer.backend_tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)

    # A space belongs to the word after it.
    lead = before.rstrip(" ")
    label = between.rstrip(" ")
    return Frame(
        before=encode(lead),
        between=[],
        after=encode(after),
        before_first=before.removeprefix(lead),
        after_first=label,
        before_second=between.removeprefix(label),
    )


def _render(tokenizer: Any, template: PairTemplate, instruction: str) -> str:
    """Render a pair with the roles that sentence-transformers gives it."""
    texts_by_role = {"system": instruction, "query": QUERY, "document": DOCUMENT}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if template.takes_parts else text}
        for role, text in texts_by_role.items()
        if text
    ]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **template.options))


def _span_of(sequence_ids: Sequence[int | None], sequence: int) -> range:
    positions = [position for position, id_ in enumerate(sequence_ids) if id_ == sequence]
    return range(positions[0], positions[-1] + 1)
