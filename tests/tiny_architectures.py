"""Builds a tiny checkpoint of any image-text-to-text architecture, by shrinking its default configuration."""

import inspect
import re
import statistics
import sys

import torch
import transformers as hf
from PIL import Image
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tests import chat_templates
from tests.tiny_models import save_checkpoint
from tests.tiny_tokenizers import create_byte_tokenizer

WIDTH = 128  # the usual size of one head, so that default rotary sections remain valid
LAYER_COUNT = 2
MAX_PARAMETER_COUNT = 30_000_000
# The first pattern that matches the name of an integer setting gives its upper limit.
SIZE_LIMITS = {
    r"^(n_group|topk_group|first_k_dense_replace|moe_layer_start_index)$|shared_experts$|heads?$": 1,
    r"per_tok|top_?k|^moe_k$": 2,
    r"experts$": 4,
    r"(layers?|depth|blocks|layer_end_index)$": LAYER_COUNT,
    r"(hidden|intermediate|embed|embedding|ffn|projection|output|input|mlp)_(size|dims?)|^d_(model|ff)$|_rank$": WIDTH,
}
TOKEN_ID_PATTERN = re.compile(r"(\w+?)(?:_token)?_(?:id|index)")
# Released checkpoints of these have no chat template.
PLAIN_TEXT_TYPES = {
    "blip",
    "blip-2",
    "florence2",
    "fuyu",
    "git",
    "got_ocr2",
    "idefics",
    "instructblip",
    "paligemma",
    "pix2struct",
    "t5gemma2",
}
# Architectures whose checkpoints use the processor of another.
PROCESSOR_TYPES = {
    "cosmos3_omni": "qwen3_vl",
    "fast_vlm": "llava",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "glmga": "glm46v",
}
_CLIP_OPTIONS = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
# Settings in which the defaults of a configuration, its processor and its image processor disagree.
PROCESSOR_OPTIONS = {
    "aya_vision": {"img_size": 56},
    "deepseek_vl": {"num_image_tokens": 196},
    "deepseek_vl_hybrid": {"num_image_tokens": 196},
    "fast_vlm": {"patch_size": 64, "vision_feature_select_strategy": "full"},
    "smolvlm": {"image_seq_len": 4},
    "instructblip": {"num_query_tokens": 32},
    "blip-2": {"num_query_tokens": 32},
    "lighton_ocr": {"patch_size": 14, "spatial_merge_size": 2},
    "llava_next_video": _CLIP_OPTIONS,
    "mistral_large4": {"patch_size": 14, "spatial_merge_size": 2},
    "video_llava": _CLIP_OPTIONS,
    "vipllava": _CLIP_OPTIONS,
}
IMAGE_PROCESSOR_OPTIONS = {
    "florence2": {"image_seq_length": 50},
    "smolvlm": {"max_image_size": {"longest_edge": 128}},
    "lighton_ocr": {"patch_size": 14},
    "llava_onevision1_5": {"temporal_patch_size": 1},
    "paligemma": {"image_seq_length": 256},
}
_GLM_OPTIONS = {"text_config": {"rope_parameters": {"mrope_section": [16, 24, 24]}}}
_OPT_OPTIONS = {"text_config": {"word_embed_proj_dim": WIDTH}}
_GEMMA_VISION_OPTIONS = {"vision_config": {"patch_size": 14}}
# With fewer heads, many of the indexer's scores are 0, and ties are broken differently in each pass.
_SPARSE_ATTENTION_OPTIONS = {"text_config": {"index_topk": 32, "index_n_heads": 16}}
CONFIG_OPTIONS = {
    "aria": {"vision_config": {"image_size": 980, "patch_size": 28}, "projector_patch_to_query_dict": {1225: 256}},
    "aya_vision": {"vision_config": {"image_size": 56}},
    "florence2": {
        "vision_config": {"depths": [1] * 4, "embed_dim": [32] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4}
    },
    "glm46v": _GLM_OPTIONS,
    "glm5_next": _SPARSE_ATTENTION_OPTIONS,
    "mistral_large4": _SPARSE_ATTENTION_OPTIONS,
    "glm_ocr": _GLM_OPTIONS,
    "glmga": _GLM_OPTIONS,
    "got_ocr2": {"vision_config": {"global_attn_indexes": []}},
    "hunyuan_vl": {"text_config": {"head_dim": WIDTH, "rope_parameters": {"mrope_section": [16, 16, 16, 16]}}},
    "hy_v4_vl": _SPARSE_ATTENTION_OPTIONS,
    "blip-2": _OPT_OPTIONS,
    "instructblip": _OPT_OPTIONS,
    "smolvlm": {"vision_config": {"image_size": 128}},
    "janus": {"vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1}},
    "lighton_ocr": {"vision_config": {"head_dim": WIDTH}},
    "llama4": {"vision_config": {"image_size": 336, "intermediate_size": 4 * WIDTH}},
    "mllama": {"vision_config": {"image_size": 56, "vision_output_dim": 2 * WIDTH}},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {"out_hidden_size": 4 * WIDTH},
    "pix2struct": {"vision_config": {"patch_embed_hidden_size": 768}},
    "shieldgemma2": _GEMMA_VISION_OPTIONS,
    "step3p7": {"text_config": {"sliding_window": 512}},
    "t5gemma2": {"encoder": _GEMMA_VISION_OPTIONS},
}


def save_tiny_architecture(output_directory, model_type):
    config_class = hf.CONFIG_MAPPING[model_type]
    settings = config_class().to_dict()
    overrides = CONFIG_OPTIONS.get(model_type, {})
    processor = create_processor(model_type, merge_settings(settings, overrides).get("vision_config") or {})
    config = config_class.from_dict(merge_settings(shrink_settings(settings, processor), overrides))
    with torch.device("meta"):
        parameter_count = hf.AutoModelForImageTextToText.from_config(config).num_parameters()
    if parameter_count > MAX_PARAMETER_COUNT:
        raise ValueError(f"{parameter_count} parameters remain")
    return save_checkpoint(output_directory, config, processor)


def create_processor(model_type, vision_settings):
    processor_type = PROCESSOR_TYPES.get(model_type, model_type)
    processor_class = getattr(hf, PROCESSOR_MAPPING_NAMES[processor_type])
    components = {}
    for name in processor_class.get_attributes():
        if "tokenizer" in name:
            components[name] = create_tokenizer(processor_class)
        elif name == "image_processor":
            image_processor_class = get_component_class(IMAGE_PROCESSOR_MAPPING_NAMES, processor_type, processor_class)
            options = get_size_options(image_processor_class, vision_settings)
            components[name] = image_processor_class(**options | IMAGE_PROCESSOR_OPTIONS.get(model_type, {}))
        else:
            mapping = VIDEO_PROCESSOR_MAPPING_NAMES if name == "video_processor" else FEATURE_EXTRACTOR_MAPPING_NAMES
            components[name] = get_component_class(mapping, processor_type, processor_class)()
    processor = processor_class(**components, **PROCESSOR_OPTIONS.get(model_type, {}))
    if model_type not in PLAIN_TEXT_TYPES:
        image_text = str(getattr(processor, "image_token", None) or "<image>")
        if model_type == "hunyuan_vl":
            image_text = processor.image_start_token + image_text + processor.image_end_token
        processor.chat_template = chat_templates.create_chatml_template(chat_templates.render_parts(image_text))
    return processor


def get_component_class(mapping, model_type, processor_class):
    """Return the class for `model_type`, or for another type with the same processor class."""
    related_types = [other for other, name in PROCESSOR_MAPPING_NAMES.items() if name == processor_class.__name__]
    for candidate_type in (model_type, *related_types):
        if entry := mapping.get(candidate_type):
            return getattr(hf, entry if isinstance(entry, str) else next(iter(entry.values())))
    raise LookupError(f"transformers names no default for a component of {processor_class.__name__}")


def get_size_options(image_processor_class, vision_settings):
    """Return the options that make an image processor's patch size and fixed input size match the vision encoder's."""
    options = {}
    patch_size = vision_settings.get("patch_size")
    if isinstance(getattr(image_processor_class, "patch_size", None), int) and isinstance(patch_size, int):
        options["patch_size"] = patch_size
    image_size = vision_settings.get("image_size")
    image_size = image_size[0] if isinstance(image_size, list | tuple) else image_size
    for name in ("size", "crop_size"):
        keys = dict(getattr(image_processor_class, name, None) or {}).keys()
        if image_size and keys in ({"height", "width"}, {"shortest_edge"}):
            options[name] = dict.fromkeys(keys, image_size)
    return options


def create_tokenizer(processor_class):
    """Return a tokenizer with the special tokens that the source of `processor_class` reads or spells out."""
    source = inspect.getsource(sys.modules[processor_class.__module__])
    attribute_names = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source))
    attribute_names -= {"bos_token", "eos_token", "pad_token", "unk_token", "add_bos_token", "add_eos_token"}
    if "image_token.content" in source:  # BLIP-2's processor adds the token itself, as an AddedToken
        attribute_names.discard("image_token")
    literal_tokens = sorted(set(re.findall(r"[\"'](<[|\w/-]+>|\[[A-Z_]+\]|\]<\][\w ]+\[>\[)[\"']", source)))
    special_tokens = {name: f"<{name}>" for name in sorted(attribute_names)}
    return create_byte_tokenizer("<|im_end|>", literal_tokens, bos_token="<s>", extra_special_tokens=special_tokens)


def shrink_settings(settings, processor):
    layer_count = settings.get("num_hidden_layers") or settings.get("depth")
    shrunk_settings = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name != "rope_parameters":
            value = shrink_settings(value, processor)
        elif name in ("image_token_id", "image_token_index", "image_patch_id") and processor.chat_template:
            value = get_image_feature_token_id(processor)
        elif name == "vocab_size":
            value = len(processor.tokenizer) + 1
        elif isinstance(name, str) and "token" in name and (match := TOKEN_ID_PATTERN.fullmatch(name)):
            value = get_special_token_id(match[1], processor)
        elif type(value) is int:
            limits = [limit for pattern, limit in SIZE_LIMITS.items() if re.search(pattern, str(name))]
            value = min([value, *limits[:1]])
        elif isinstance(value, list | tuple) and value:
            value = shrink_list(name, list(value), layer_count)
        shrunk_settings[name] = value
    return shrunk_settings


def shrink_list(name, values, layer_count):
    if len(values) == layer_count:  # one value for each layer: keep two that differ
        return [values[0], next((value for value in values if value != values[0]), values[0])]
    if re.search(r"layers?$|index|indices", name) and all(type(value) is int for value in values):
        return [LAYER_COUNT - 1]
    return values


def get_image_feature_token_id(processor):
    """Return the most frequent token in a prompt of one image."""
    message = {"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (224, 224))}]}
    return statistics.mode(map(int, processor.apply_chat_template([message], tokenize=True, return_tensors="pt")[0]))


def get_special_token_id(name, processor):
    """Return the id of a token such as "image", or the id after the last one if the processor has no such token."""
    tokenizer = processor.tokenizer
    for owner in (tokenizer, processor):
        if token := getattr(owner, f"{name}_token", None):
            token_id = tokenizer.convert_tokens_to_ids(str(token))
            if token_id is not None:
                return token_id
    return len(tokenizer)


def merge_settings(settings, overrides):
    merged_settings = dict(settings)
    for name, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(settings.get(name), dict)
        merged_settings[name] = merge_settings(settings[name], value) if is_nested else value
    return merged_settings
