"""Finds out whether a model embeds or scores texts, and how, mostly from sentence-transformers' files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import json
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import context_length
from common.checkpoints.reading import reading
from common.errors import StartupError
from common.generation import PoolingMode, Task

# These number their positions from just after the padding token's id.
LIKE_ROBERTA = "roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text"
OTHER_HEADS = "Classification", "QuestionAnswering", "MultipleChoice"  # how their classes' names end
QWEN3_VERDICTS = "yes", "no"
MODE_SWITCHES = {  # as most models' files have them
    "pooling_mode_cls_token": PoolingMode.CLS,
    "pooling_mode_max_tokens": PoolingMode.MAX,
    "pooling_mode_mean_tokens": PoolingMode.MEAN,
    "pooling_mode_mean_sqrt_len_tokens": PoolingMode.MEAN_SQRT_LEN,
    "pooling_mode_weightedmean_tokens": PoolingMode.WEIGHTED_MEAN,
    "pooling_mode_lasttoken": PoolingMode.LAST,
}


class Dense(NamedTuple):
    """A linear layer whose weights are in a folder of their own."""

    folder: Path
    num_outputs: int
    activation: str  # the name of torch's class


@dataclass(frozen=True)
class Normalize:
    pass


class Shorten(NamedTuple):
    """Keeps a vector's first dimensions."""

    num_outputs: int


@dataclass(frozen=True)
class Classifier:
    """The head of transformers' class for sequence classification."""


class Verdict(NamedTuple):
    """A language model's logit for one token, less that for another. Each is an id, or its text."""

    true_token: int | str
    false_token: int | str | None


class PairTemplate(NamedTuple):
    """How a reranker's chat template is given a query and a document."""

    options: dict[str, Any]
    takes_parts: bool  # a message's content is a list of parts, and not a string


Step = Dense | Normalize | Shorten
Head = Classifier | Verdict


@dataclass(frozen=True)
class PoolingConfig:
    task: Task
    modes: tuple[PoolingMode, ...]
    head: Head | None  # the pooled vector goes through this,
    steps: tuple[Step, ...]  # or through these
    width: int  # of the result: its dimensions, or its number of labels
    max_length: int  # of an input, with its special tokens
    labels: tuple[str, ...] = ()
    is_multi_label: bool = False
    pools_prompt: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lowercases: bool = False
    template: PairTemplate | None = None  # without one, the tokenizer adds its special tokens


class _Pipeline(NamedTuple):
    task: Task
    modes: tuple[PoolingMode, ...]
    head: Head | None = None
    steps: tuple[Step, ...] = ()
    pools_prompt: bool = True


def load_pooling_config(
    checkpoint: Checkpoint, config: Any, max_total_tokens: int | None = None
) -> PoolingConfig | None:
    """Describe a model that embeds or scores. Return None for one that generates."""
    checkpoint = checkpoint if (checkpoint.folder / "modules.json").exists() else checkpoint.whole
    with reading(f"the sentence-transformers files of {checkpoint.model_id}"):
        general = checkpoint.settings("config_sentence_transformers.json")
        pipeline = _read_modules(checkpoint, general) or _infer_pipeline(checkpoint, config)
        if not pipeline:
            return None
        of_text = checkpoint.settings("sentence_bert_config.json")
        prompts = {name: str(text or "") for name, text in (general.get("prompts") or {}).items()}
        default_name = general.get("default_prompt_name")
        width = _width(pipeline, config)
        return PoolingConfig(
            task=pipeline.task,
            modes=pipeline.modes,
            head=pipeline.head,
            steps=pipeline.steps,
            width=width,
            max_length=_max_length(checkpoint, config, of_text.get("max_seq_length"), max_total_tokens),
            labels=_labels(config, width) if pipeline.task is Task.SCORE else (),
            is_multi_label=getattr(config, "problem_type", None) == "multi_label_classification",
            pools_prompt=pipeline.pools_prompt,
            prompts=prompts,
            default_prompt=prompts[default_name] if default_name else "",
            lowercases=bool(of_text.get("do_lower_case")),
            template=_read_template(checkpoint, pipeline, of_text),
        )


def is_encoder(config: Any) -> bool:
    """Tell whether a model is like BERT. transformers has causal classes for those too, for the rare one so trained."""
    is_like_bert = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
    return is_like_bert and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))


def _read_modules(checkpoint: Checkpoint, general: dict[str, Any]) -> _Pipeline | None:
    """Follow modules.json, if it lists more than the transformer."""
    path = checkpoint.folder / "modules.json"
    modules = json.decode(path.read_bytes())[1:] if path.exists() else []
    if not modules:
        return None
    task = Task.SCORE if general.get("model_type") == "CrossEncoder" else Task.EMBED
    first, *others = modules
    settings = checkpoint.settings(f"{first['path']}/config.json")
    if _kind(first) == "LogitScore":
        verdict = Verdict(settings["true_token_id"], settings.get("false_token_id"))
        return _Pipeline(Task.SCORE, (PoolingMode.LAST,), verdict)
    if _kind(first) != "Pooling":
        raise _unsupported(checkpoint, first)
    if not settings:
        raise StartupError(f"{checkpoint.model_id} has no {first['path']}/config.json: use a complete checkpoint")
    steps = [_read_step(checkpoint, module) for module in others]
    if num_kept := general.get("truncate_dim"):
        steps.append(Shorten(num_kept))
    return _Pipeline(task, _read_modes(settings), None, tuple(steps), settings.get("include_prompt", True))


def _read_template(checkpoint: Checkpoint, pipeline: _Pipeline, of_text: dict[str, Any]) -> PairTemplate | None:
    """Find out whether inputs go through the chat template, as they do if the model was saved as taking messages."""
    of_messages = of_text.get("modality_config", {}).get("message")
    if not of_messages and not isinstance(pipeline.head, Verdict):
        return None
    if pipeline.task is Task.EMBED:
        raise StartupError(f"{checkpoint.model_id} embeds texts through its chat template, which is not served")
    options = of_text.get("processing_kwargs", {}).get("chat_template", {})
    return PairTemplate(options, takes_parts=bool(of_messages and of_messages.get("format") == "structured"))


def _read_modes(settings: dict[str, Any]) -> tuple[PoolingMode, ...]:
    named = settings.get("pooling_mode")
    if named:
        return tuple(map(PoolingMode, [named] if isinstance(named, str) else named))
    return tuple(mode for switch, mode in MODE_SWITCHES.items() if settings.get(switch)) or (PoolingMode.MEAN,)


def _read_step(checkpoint: Checkpoint, module: dict[str, Any]) -> Step:
    if _kind(module) == "Normalize":
        return Normalize()
    settings = checkpoint.settings(f"{module['path']}/config.json")
    if _kind(module) != "Dense" or settings.get("use_residual"):
        raise _unsupported(checkpoint, module)
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    return Dense(checkpoint.folder / module["path"], settings["out_features"], activation)


def _kind(module: dict[str, Any]) -> str:
    return str(module["type"]).rpartition(".")[2]


def _unsupported(checkpoint: Checkpoint, module: dict[str, Any]) -> StartupError:
    return StartupError(f"{checkpoint.model_id} has a {_kind(module)} module of a kind that is not served")


def _infer_pipeline(checkpoint: Checkpoint, config: Any) -> _Pipeline | None:
    """Go by the model's class, for lack of files that say how it pools."""
    architecture = config.architectures[0] if config.architectures else ""
    if architecture.endswith("ForSequenceClassification"):
        return _Pipeline(Task.SCORE, (PoolingMode.CLS if is_encoder(config) else PoolingMode.LAST,), Classifier())
    if architecture.endswith(OTHER_HEADS):
        raise StartupError(f"a {architecture} neither generates, embeds nor scores texts: give another --model-id")
    if is_encoder(config) or architecture.endswith("EncoderModel"):
        return _Pipeline(Task.EMBED, (PoolingMode.MEAN,))

    is_base_model = architecture.endswith("Model") and architecture == MODEL_MAPPING_NAMES.get(config.model_type)
    lacks_head = is_base_model and not config.is_encoder_decoder and not getattr(config, "tie_word_embeddings", True)
    if lacks_head:
        return _Pipeline(Task.EMBED, (PoolingMode.LAST,))
    # Qwen3's rerankers were first published with nothing but their names to tell them from its chat models.
    name = checkpoint.model_id.rstrip("/").rpartition("/")[2].lower()
    if config.model_type == "qwen3" and "qwen3-reranker" in name:
        return _Pipeline(Task.SCORE, (PoolingMode.LAST,), Verdict(*QWEN3_VERDICTS))
    return None


def _width(pipeline: _Pipeline, config: Any) -> int:
    if pipeline.head:
        return int(config.num_labels) if isinstance(pipeline.head, Classifier) else 1
    width: int = config.get_text_config().hidden_size * len(pipeline.modes)
    for step in pipeline.steps:
        if isinstance(step, Dense):
            width = step.num_outputs
        elif isinstance(step, Shorten):
            width = min(width, step.num_outputs)
    return width


def _labels(config: Any, count: int) -> tuple[str, ...]:
    names = config.id2label if config.num_labels == count else {}
    return tuple(names.get(index, f"LABEL_{index}") for index in range(count))


def _max_length(checkpoint: Checkpoint, config: Any, stated: int | None, max_total_tokens: int | None) -> int:
    num_unused = config.pad_token_id + 1 if config.model_type in LIKE_ROBERTA else 0
    positions = context_length(config, None).prompt - num_unused
    of_tokenizer = checkpoint.with_tokenizer.settings("tokenizer_config.json").get("model_max_length")
    return int(min(limit for limit in (stated or of_tokenizer, positions, max_total_tokens) if limit))
