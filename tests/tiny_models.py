"""Tiny checkpoints with random weights and each family's real model and processor classes."""

from functools import partial

import torch
import transformers as hf

from tests import chat_templates
from tests.tiny_tokenizers import create_byte_tokenizer, create_sentencepiece_tokenizer

CONTEXT_LENGTH = 2048
TEXT_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT_LENGTH,
}
VISION_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 16}
CLIP_VISION_CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, **VISION_CONFIG}
SQUARE_SIZE = {"height": 64, "width": 64}
AREA_LIMITS = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
GRID_PINPOINTS = [[64, 128], [128, 64], [128, 128]]
EXPERT_CONFIG = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT_CONFIG = EXPERT_CONFIG | {"shared_expert_intermediate_size": 16}
LINEAR_ATTENTION_CONFIG = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# The budget is shorter than any prompt, so attention is sparse.
SPARSE_ATTENTION_CONFIG = {
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "hc_lowrank": 8,
}
NGRAM_EMBEDDING_CONFIG = {"ple_layer_ids": [1], "ngram_vocab_size_base": 100, "split_ngram_parts": 1}


def save_checkpoint(output_directory, config, processor):
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    tokenizer = processor.tokenizer
    with torch.no_grad():
        for weight in model.parameters():  # large enough for every token and position to affect the logits
            if weight.dim() > 1:
                weight.normal_(std=1.5 * weight[0].numel() ** -0.5)
        # Only letters and spaces are generated, so that the output is text and has no early EOS token.
        letter_ids = tokenizer.encode("abcdefghijklmnopqrstuvwxyz ", add_special_tokens=False)
        if (output_layer := model.get_output_embeddings()) is not None:
            other_ids = [token_id for token_id in range(len(output_layer.weight)) if token_id not in letter_ids]
            output_layer.weight[other_ids] *= 0.01
    model.generation_config = hf.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=tokenizer.bos_token_id if config.is_encoder_decoder else None,
    )
    model.save_pretrained(output_directory)
    processor.save_pretrained(output_directory)
    return str(output_directory)


def get_token_ids(tokenizer, tokens, suffix="_id"):
    return {name + suffix: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def save_smolvlm(output_directory):
    tile_tokens = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    control_tokens = ["<image>", "<fake_token_around_image>", "<global-img>", *tile_tokens]
    tokenizer = create_byte_tokenizer("<end_of_utterance>", control_tokens, merged_initials="")
    image_processor = hf.Idefics3ImageProcessor(size={"longest_edge": 512}, max_image_size={"longest_edge": 512})
    template = chat_templates.create_plain_role_template("<image>", "<end_of_utterance>")
    vision_config = {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 64, "image_size": 512}
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": None, **TEXT_CONFIG},
        vision_config=VISION_CONFIG | vision_config,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=4,
    )
    processor = hf.Idefics3Processor(image_processor, tokenizer, image_seq_len=4, chat_template=template)
    return save_checkpoint(output_directory, config, processor)


def create_qwen_tokenizer():
    """Return the tokenizer and the configuration's token ids. As in the real ones, <think> is not a special token."""
    tokens = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokenizer = create_byte_tokenizer("<|im_end|>", ["<|im_start|>", *tokens.values()])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer, get_token_ids(tokenizer, tokens)


def save_qwen2_5_vl(output_directory):
    tokenizer, token_ids = create_qwen_tokenizer()
    rope_parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision_config = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "window_size": 64, "fullatt_block_indexes": [1]}
    config = hf.Qwen2_5_VLConfig(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope_parameters, **TEXT_CONFIG, "head_dim": 8},
        vision_config=vision_config | VISION_CONFIG,
        **token_ids,
    )
    image_processor = hf.Qwen2VLImageProcessor(patch_size=16, size=AREA_LIMITS)
    processor = hf.Qwen2_5_VLProcessor(image_processor, tokenizer, hf.Qwen2VLVideoProcessor(), chat_templates.QWEN2_VL)
    return save_checkpoint(output_directory, config, processor)


def save_qwen(output_directory, model_type, template, text_config, vision_config):
    """Qwen3-VL and its successors. As in the real ones, `vocab_size` is padded beyond the tokenizer's length."""
    tokenizer, token_ids = create_qwen_tokenizer()
    rope_parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    common_text_config = {
        "vocab_size": len(tokenizer) + 8,
        "eos_token_id": tokenizer.eos_token_id,
        "rope_parameters": rope_parameters | {"mrope_interleaved": True},
    }
    common_vision_config = {"depth": 3, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=TEXT_CONFIG | common_text_config | text_config,
        vision_config=VISION_CONFIG | common_vision_config | vision_config,
        **token_ids,
    )
    image_processor = hf.Qwen2VLImageProcessor(patch_size=16, size=AREA_LIMITS)
    processor = hf.Qwen3VLProcessor(image_processor, tokenizer, hf.Qwen3VLVideoProcessor(), template)
    return save_checkpoint(output_directory, config, processor)


def save_qwen3_vl(output_directory, model_type="qwen3_vl", template=chat_templates.QWEN3_VL, **text_config):
    return save_qwen(output_directory, model_type, template, text_config, {"deepstack_visual_indexes": [0, 1]})


def save_hybrid_qwen(output_directory, model_type, **text_config):
    """Qwen3.5 and later, which alternate linear attention with full or sparse attention."""
    return save_qwen(output_directory, model_type, chat_templates.QWEN3_5, LINEAR_ATTENTION_CONFIG | text_config, {})


def create_gemma_tokenizer(eos_token, control_tokens, special_tokens):
    return create_sentencepiece_tokenizer(
        eos_token, control_tokens, add_prefix_space=False, bos_token="<bos>", extra_special_tokens=special_tokens
    )


def save_gemma3(output_directory):
    """Its sliding window is 8 tokens, shorter than any prompt and than an image."""
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = create_gemma_tokenizer("<end_of_turn>", ["<start_of_turn>"], tokens)
    text_config = {
        "vocab_size": len(tokenizer),
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 9,
        "tie_word_embeddings": False,
    }
    config = hf.Gemma3Config(
        text_config=TEXT_CONFIG | text_config,
        vision_config=CLIP_VISION_CONFIG | {"vision_use_head": False},
        mm_tokens_per_image=16,
        tie_word_embeddings=False,
        **get_token_ids(tokenizer, tokens, "_index"),
    )
    image_processor = hf.Gemma3ImageProcessor(size=SQUARE_SIZE)
    processor = hf.Gemma3Processor(image_processor, tokenizer, chat_templates.GEMMA3, image_seq_length=16)
    return save_checkpoint(output_directory, config, processor)


def save_gemma3n(output_directory):
    """Its last four token ids lie beyond the per-layer embeddings, in the vision and audio embedders."""
    tokens = {"boi_token": "<start_of_image>", "boa_token": "<start_of_audio>", "eoi_token": "<end_of_image>"}
    tokens |= {"image_token": "<image_soft_token>", "eoa_token": "<end_of_audio>", "audio_token": "<audio_soft_token>"}
    tokenizer = create_gemma_tokenizer("<end_of_turn>", [], tokens)
    token_ids = get_token_ids(tokenizer, tokens)
    text_config = {
        "vocab_size": len(tokenizer),
        "vocab_size_per_layer_input": token_ids["eoi_token_id"],
        "hidden_size_per_layer_input": 8,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        "tie_word_embeddings": False,
    }
    vision_arguments = {"channel_multiplier": 0.02, "msfa_output_resolution": 2}
    config = hf.Gemma3nConfig(
        text_config=TEXT_CONFIG | text_config,
        vision_config={"vocab_offset": token_ids["eoi_token_id"], "vocab_size": 2, "model_args": vision_arguments},
        audio_config={"vocab_offset": token_ids["eoa_token_id"], "hidden_size": 32, "conf_num_hidden_layers": 1},
        vision_soft_tokens_per_image=4,
        tie_word_embeddings=False,
        **token_ids,
    )
    processor = hf.Gemma3nProcessor(
        hf.Gemma3nAudioFeatureExtractor(),
        hf.SiglipImageProcessor(size=SQUARE_SIZE),
        tokenizer,
        chat_templates.GEMMA3N,
        image_seq_length=4,
    )
    return save_checkpoint(output_directory, config, processor)


def save_gemma4(output_directory, model_type="gemma4", **text_config):
    """Its last two layers reuse the cache of the first two, and its full layers have wider heads than the others."""
    tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>"}
    tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = create_gemma_tokenizer("<turn|>", ["<|turn>", "<|think|>", "<|channel>", "<channel|>"], tokens)
    common_text_config = {
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "global_head_dim": 32,
        "final_logit_softcapping": 5.0,
        "tie_word_embeddings": False,
    }
    if model_type == "gemma4":
        common_text_config |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 8}
        vision_config = TEXT_CONFIG | {"num_hidden_layers": 1, "position_embedding_size": 1024}
        classes = hf.Gemma4Processor, hf.Gemma4AudioFeatureExtractor, hf.Gemma4ImageProcessor, hf.Gemma4VideoProcessor
    else:
        vision_config = {"mm_embed_dim": 32, "output_proj_dims": 32}
        class_suffixes = "Processor", "AudioFeatureExtractor", "ImageProcessor", "VideoProcessor"
        classes = [getattr(hf, f"Gemma4Unified{suffix}") for suffix in class_suffixes]
    processor_class, feature_extractor_class, image_processor_class, video_processor_class = classes
    patch_options = {"patch_size": 8, "pooling_kernel_size": 2}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=TEXT_CONFIG | common_text_config | text_config,
        vision_config=vision_config | patch_options,
        tie_word_embeddings=False,
        **get_token_ids(tokenizer, tokens),
    )
    image_processor = image_processor_class(max_soft_tokens=70, **patch_options)
    processor = processor_class(
        feature_extractor_class(), image_processor, tokenizer, video_processor_class(), chat_templates.GEMMA4
    )
    return save_checkpoint(output_directory, config, processor)


def save_llava(output_directory, model_type="llava", template=chat_templates.LLAVA, text_config=None, **tiling_options):
    """It has Llama 2's kind of tokenizer, which adds the BOS token and a leading space."""
    tokenizer = create_sentencepiece_tokenizer(
        "</s>", ["<image>"], add_prefix_space=True, bos_token="<s>", add_bos_token=True
    )
    config = hf.AutoConfig.for_model(
        model_type,
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), **TEXT_CONFIG, **(text_config or {})},
        vision_config={"model_type": "clip_vision_model", **CLIP_VISION_CONFIG},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        **tiling_options,
    )
    image_processor_class = hf.LlavaNextImageProcessor if tiling_options else hf.CLIPImageProcessor
    processor_class = hf.LlavaNextProcessor if tiling_options else hf.LlavaProcessor
    image_processor = image_processor_class(size={"shortest_edge": 64}, crop_size=SQUARE_SIZE, **tiling_options)
    options = {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = processor_class(image_processor, tokenizer, chat_template=template, **options)
    return save_checkpoint(output_directory, config, processor)


def save_llava_next(output_directory, **text_config):
    text_config = {"model_type": "mistral", "sliding_window": 24} | text_config
    template = chat_templates.LLAVA_NEXT
    return save_llava(output_directory, "llava_next", template, text_config, image_grid_pinpoints=GRID_PINPOINTS)


def save_llava_onevision(output_directory):
    tokenizer = create_byte_tokenizer("<|im_end|>", ["<|im_start|>", "<image>", "<video>"])
    pinpoints = [[64, 64], *GRID_PINPOINTS]
    config = hf.LlavaOnevisionConfig(
        text_config={"model_type": "qwen2", "vocab_size": len(tokenizer), **TEXT_CONFIG},
        vision_config={"model_type": "siglip_vision_model", "vision_use_head": False, **CLIP_VISION_CONFIG},
        image_grid_pinpoints=pinpoints,
        **get_token_ids(tokenizer, {"image_token": "<image>", "video_token": "<video>"}, "_index"),
    )
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=SQUARE_SIZE, image_grid_pinpoints=pinpoints),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=chat_templates.LLAVA_ONEVISION,
    )
    return save_checkpoint(output_directory, config, processor)


def save_internvl(output_directory):
    """It has dynamic RoPE. Its video token is the last, as in hiyouga/LlamaFactory#8342, and beyond `vocab_size`."""
    tokens = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = create_byte_tokenizer("<|im_end|>", [], extra_special_tokens=tokens | {"video_token": "<video>"})
    rope_parameters = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 2.0}
    text_config = {"model_type": "qwen2", "vocab_size": tokenizer.video_token_id, "rope_parameters": rope_parameters}
    config = hf.InternVLConfig(
        text_config=TEXT_CONFIG | text_config,
        vision_config=CLIP_VISION_CONFIG,
        image_token_id=tokenizer.context_image_token_id,
    )
    image_processor = hf.GotOcr2ImageProcessor(size=SQUARE_SIZE, max_patches=3)
    processor = hf.InternVLProcessor(
        image_processor, tokenizer, hf.InternVLVideoProcessor(), 4, chat_templates.INTERNVL
    )
    return save_checkpoint(output_directory, config, processor)


def save_mistral3(output_directory):
    control_tokens = ["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = create_byte_tokenizer("</s>", [*control_tokens, "[THINK]", "[/THINK]"], bos_token="<s>")
    config = hf.Mistral3Config(
        text_config={"model_type": "mistral", "vocab_size": len(tokenizer), "sliding_window": None, **TEXT_CONFIG},
        vision_config={"model_type": "pixtral", **CLIP_VISION_CONFIG, "image_size": 128},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    image_processor = hf.PixtralImageProcessor(size={"longest_edge": 128})
    processor = hf.PixtralProcessor(
        image_processor, tokenizer, spatial_merge_size=2, chat_template=chat_templates.MISTRAL3
    )
    return save_checkpoint(output_directory, config, processor)


def save_glm4v(output_directory):
    tokens = {"image_token": "<|image|>", "image_start_token": "<|begin_of_image|>"}
    tokens |= {"image_end_token": "<|end_of_image|>", "video_token": "<|video|>"}
    tokens |= {"video_start_token": "<|begin_of_video|>", "video_end_token": "<|end_of_video|>"}
    tokenizer = create_byte_tokenizer("<|user|>", ["[gMASK]", "<sop>", "<|system|>", "<|assistant|>", *tokens.values()])
    tokenizer.add_tokens(["<think>", "</think>", "/nothink"])
    rope_parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = hf.Glm4vConfig(
        text_config={**TEXT_CONFIG, "vocab_size": len(tokenizer), "rope_parameters": rope_parameters, "head_dim": 8},
        vision_config=VISION_CONFIG | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "image_size": 64},
        **get_token_ids(tokenizer, tokens),
    )
    image_processor = hf.Glm4vImageProcessor(patch_size=16, size=AREA_LIMITS | {"longest_edge": 2 * 128 * 128})
    processor = hf.Glm4vProcessor(image_processor, tokenizer, hf.Glm4vVideoProcessor(), chat_templates.GLM4V)
    return save_checkpoint(output_directory, config, processor)


def save_lfm2_vl(output_directory):
    tile_tokens = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    tokens = {"image_token": "<image>", "image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
    tokens["image_thumbnail_token"] = "<|img_thumbnail|>"
    tokenizer = create_byte_tokenizer(
        "<|im_end|>", ["<|im_start|>", *tile_tokens], bos_token="<|startoftext|>", extra_special_tokens=tokens
    )
    text_config = {"vocab_size": len(tokenizer), "layer_types": ["conv", "full_attention"], "block_multiple_of": 16}
    config = hf.Lfm2VlConfig(
        text_config={"model_type": "lfm2", **TEXT_CONFIG, **text_config, "tie_word_embeddings": False},
        vision_config={"model_type": "siglip2_vision_model", "num_patches": 16, **CLIP_VISION_CONFIG},
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=32,
        tie_word_embeddings=False,
    )
    image_processor = hf.Lfm2VlImageProcessor(tile_size=64, max_tiles=4, min_image_tokens=1, max_image_tokens=4)
    processor = hf.Lfm2VlProcessor(image_processor, tokenizer, chat_templates.LFM2_VL)
    return save_checkpoint(output_directory, config, processor)


# Every test of the engine runs on these.
FAMILIES = {
    "smolvlm": save_smolvlm,
    "qwen3_vl": save_qwen3_vl,
    "qwen2_5_vl": save_qwen2_5_vl,
    "gemma3": save_gemma3,
    "llava": save_llava,
    "llava_next": save_llava_next,
    "internvl": save_internvl,
}
_QWEN4_MOE_CONFIG = SPARSE_ATTENTION_CONFIG | SHARED_EXPERT_CONFIG | NGRAM_EMBEDDING_CONFIG
_GEMMA4_LARGE_CONFIG = {
    "use_bidirectional_attention": "vision",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
RECENT_FAMILIES = {
    "qwen3_vl_moe": partial(
        save_qwen3_vl, model_type="qwen3_vl_moe", template=chat_templates.QWEN3_VL_THINKING, **EXPERT_CONFIG
    ),
    "qwen3_5": partial(save_hybrid_qwen, model_type="qwen3_5"),
    "qwen3_5_moe": partial(save_hybrid_qwen, model_type="qwen3_5_moe", **SHARED_EXPERT_CONFIG),
    "qwen4": partial(save_hybrid_qwen, model_type="qwen4", **SPARSE_ATTENTION_CONFIG),
    "qwen4_moe": partial(save_hybrid_qwen, model_type="qwen4_moe", **_QWEN4_MOE_CONFIG),
    "qwen4_exp": partial(save_hybrid_qwen, model_type="qwen4_exp", **_QWEN4_MOE_CONFIG),
    "gemma4": save_gemma4,
    "gemma4_moe": partial(
        save_gemma4,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=16,
        **_GEMMA4_LARGE_CONFIG,
    ),
    "gemma4_unified": partial(save_gemma4, model_type="gemma4_unified", sliding_window=72, **_GEMMA4_LARGE_CONFIG),
}
GENERAL_FAMILIES = {
    "gemma3n": save_gemma3n,
    "mistral3": save_mistral3,
    "glm4v": save_glm4v,
    "llava_onevision": save_llava_onevision,
    "lfm2_vl": save_lfm2_vl,
}
