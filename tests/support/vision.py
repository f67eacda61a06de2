"""Tiny random vision-language models, and images to show them."""

import base64
import io

import torch
import transformers
from PIL import Image, ImageDraw

from common.images.tiling import Tiler
from tests.support.checkpoints import USUAL, VOCAB_SIZE, byte_level_tokenizer, disturbed
from tests.support.families import DELTA_NET, GEMMA, LLAMA_4, QWEN_EXPERTS, SHARED_QWEN_EXPERTS, VARIANTS

WORDS = ["<image>", "<boi>", "<eoi>", "<video>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
WORDS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
WORDS += ["[IMG_BREAK]", "[IMG_END]", "<|image|>", "<|image_start|>", "<|image_end|>"]
WORDS += ["<|tile_x_separator|>", "<|tile_y_separator|>"]
IMAGE, BOI, EOI, VIDEO = range(VOCAB_SIZE, VOCAB_SIZE + 4)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ 'PICTURE' if part['type'] == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)
TEXT = USUAL | {"vocab_size": VOCAB_SIZE + len(WORDS), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
TOWER = {"hidden_size": 24, "intermediate_size": 30, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 4}
SQUARE = {"size": {"height": 32, "width": 32}}
PINS = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
CLIP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
LLAVA = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
QWEN = {
    "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 2, 2]}}
}
QWEN |= {"video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
QWEN_IMAGES = {"patch_size": 4, "min_pixels": 64, "max_pixels": 2500}
QWEN_3_TOWER = QWEN_TOWER | {"hidden_size": 24, "out_hidden_size": 60, "intermediate_size": 30}
QWEN_3_TOWER |= {"num_position_embeddings": 16}
QWEN_3_TEXT = TEXT | {"head_dim": 24, "num_hidden_layers": 3}
QWEN_3_TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [1, 2, 1]}}
DEEPSTACK = {"vision_config": QWEN_3_TOWER | {"deepstack_visual_indexes": [0, 1]}}
GEMMA_4_TEXT = TEXT | {name: value for name, value in VARIANTS["gemma4_text-per-layer"].items() if name != "family"}
GEMMA_4_TEXT |= {"vocab_size_per_layer_input": TEXT["vocab_size"], "pad_token_id": 2, "final_logit_softcapping": 3.0}
GEMMA_4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 12, "position_embedding_size": 64}
LLAMA_4_TOWER = TOWER | {"intermediate_size": 96, "projector_input_dim": 30, "projector_output_dim": 30}
PERCEIVER = {"hidden_size": 60, "resampler_n_latents": 7, "resampler_depth": 1, "resampler_n_heads": 2}
PERCEIVER |= {"resampler_head_dim": 6, "num_key_value_heads": 1}
MLLAMA_TOWER = {
    "attention_heads": 2,
    "num_global_layers": 1,
    "intermediate_layers_indices": [0],
    "vision_output_dim": 48,
}

# For each: the config, the image processor's class and settings, and the processor's settings.
FAMILIES = {
    "idefics2": (
        {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": TOWER, "perceiver_config": PERCEIVER},
        ("Idefics2", {"size": {"shortest_edge": 16, "longest_edge": 32}}, {"image_seq_len": 7}),
    ),
    "idefics3": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER, "pad_token_id": None},
        ("Idefics3", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}, {"image_seq_len": 16}),
    ),
    "llava": ({"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER}, ("CLIP", CLIP, LLAVA)),
    "llava_next": (
        {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": TOWER} | PINS,
        ("LlavaNext", CLIP | PINS, LLAVA),
    ),
    "paligemma": (
        {"text_config": TEXT | {"model_type": "gemma", "head_dim": 14}, "vision_config": TOWER, "projection_dim": 60},
        ("Siglip", SQUARE | {"image_seq_length": 64}, {}),
    ),
    "gemma3": (
        {"text_config": TEXT | GEMMA, "vision_config": TOWER, "mm_tokens_per_image": 16},
        ("Gemma3", SQUARE, {"image_seq_length": 16}),
    ),
    "qwen2_vl": (
        QWEN | {"vision_config": QWEN_TOWER | {"embed_dim": 24, "hidden_size": 60}},
        ("Qwen2VL", QWEN_IMAGES, None),
    ),
    "qwen2_5_vl": (
        QWEN
        | {
            "vision_config": QWEN_TOWER
            | {"hidden_size": 24, "out_hidden_size": 60, "intermediate_size": 30, "window_size": 16}
        },
        ("Qwen2VL", QWEN_IMAGES, None),
    ),
    "qwen3_vl": (QWEN | DEEPSTACK | {"text_config": QWEN_3_TEXT}, ("Qwen2VL", QWEN_IMAGES, None)),
    "qwen3_vl_moe": (QWEN | DEEPSTACK | {"text_config": QWEN_3_TEXT | QWEN_EXPERTS}, ("Qwen2VL", QWEN_IMAGES, None)),
    "qwen3_5": (
        QWEN | {"text_config": QWEN_3_TEXT | DELTA_NET, "vision_config": QWEN_3_TOWER},
        ("Qwen2VL", QWEN_IMAGES, None),
    ),
    "qwen3_5_moe": (
        QWEN | {"text_config": QWEN_3_TEXT | DELTA_NET | SHARED_QWEN_EXPERTS, "vision_config": QWEN_3_TOWER},
        ("Qwen2VL", QWEN_IMAGES, None),
    ),
    "mistral3": (
        {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": TOWER | {"head_dim": 12}},
        ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": 4}, None),
    ),
    "gemma4": (
        {
            "text_config": GEMMA_4_TEXT | {"use_bidirectional_attention": "vision"},
            "vision_config": GEMMA_4_TOWER,
            "boi_token_id": BOI,
            "eoi_token_id": EOI,
        },
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, None),
    ),
    "llama4": (
        {"text_config": TEXT | LLAMA_4, "vision_config": LLAMA_4_TOWER | {"vision_output_dim": 30}},
        (None, SQUARE | {"max_patches": 4}, None),
    ),
    "mllama": (
        {
            "text_config": TEXT | {"vocab_size": IMAGE, "num_hidden_layers": 3, "cross_attention_layers": [1]},
            "vision_config": TOWER | MLLAMA_TOWER,
        },
        ("Mllama", SQUARE, {}),
    ),
}


def save_seeing(folder, family, **text_changes):
    torch.manual_seed(0)
    settings, (image_class, image_settings, processor_settings) = FAMILIES[family]
    settings = {name: dict(value) if isinstance(value, dict) else value for name, value in settings.items()}
    settings["text_config"] |= text_changes
    config = transformers.AutoConfig.for_model(family, **settings)
    config.image_token_id = IMAGE
    disturbed(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)

    words = byte_level_tokenizer()
    words.add_special_tokens(WORDS)
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "image_boundary_token": WORDS[4]}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )
    image_processor = getattr(transformers, f"{image_class}ImageProcessorPil", transformers.ImageProcessingMixin)
    images = image_processor(**image_settings)
    parts = [images, tokenizer]
    if processor_settings is not None:
        parts = [transformers.PROCESSOR_MAPPING[type(config)](images, tokenizer, **processor_settings)]
    for part in parts:
        part.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("PICTURE", picture_words(family)))
    return folder


def picture_words(family):
    """Return the placeholder that stands for an image in this family's prompts."""
    if "qwen" in family:
        return "<boi><image><eoi>"
    return {"gemma3": "<boi>", "llama4": "<|image|>"}.get(family, "<image>")


def their_inputs(folder, family, text, images, **options):
    """Return the inputs from transformers' processor, or from its parts where the whole needs torchvision."""
    _, (_, _, processor_settings) = FAMILIES[family]
    if processor_settings is not None:
        processor = transformers.AutoProcessor.from_pretrained(folder)
        if family == "mllama":  # or it would have two BOS
            options["add_special_tokens"] = False
        inputs = processor(images=[images], text=[text], return_tensors="pt", **options)
        return {name: value for name, value in inputs.items() if name not in ("labels", "attention_mask")}

    inputs, image_texts = _from_parts(folder, family, images)
    first, *rest = text.split("<|image|>" if family == "llama4" else "<image>")
    text = first + "".join(image_text + more for image_text, more in zip(image_texts, rest, strict=True))
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt", **options).input_ids
    if family not in ("llama4", "mistral3"):
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    return inputs | {"input_ids": ids}


def _from_parts(folder, family, images):
    """Return the model's inputs for some images, and the text that stands for each."""
    if family == "llama4":  # its pixels can only be ours
        tiler = Tiler.from_folder(folder)
        pixels = torch.cat([tiler([[image]], "pt")["pixel_values"] for image in images]).float()
        texts = [transformers.Llama4Processor._prompt_split_image(None, tiler.grid(image), 16) for image in images]
        return {"pixel_values": pixels}, [text.replace("<|patch|>", "<image>") for text in texts]
    options = {"patch_size": 8} if family == "mistral3" else {}
    inputs = dict(transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt", **options))
    if family == "mistral3":
        grids = (torch.as_tensor(inputs["image_sizes"]) // 8).tolist()
        rows = [("<image>" * num_columns + "[IMG_BREAK]") * num_rows for num_rows, num_columns in grids]
        return inputs, [text.removesuffix("[IMG_BREAK]") + "[IMG_END]" for text in rows]
    if family == "gemma4":
        return inputs, [f"<boi>{'<image>' * count}<eoi>" for count in inputs.pop("num_soft_tokens_per_image")]
    return inputs, ["<image>" * (grid.prod() // 4) for grid in inputs["image_grid_thw"]]


def drawing(colour="red", size=(90, 50)):
    """Draw a disc on white."""
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return image


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
