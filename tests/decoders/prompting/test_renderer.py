"""The renderer on each family's test template and tokenizer. No weights are involved."""

import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from counterlens.decoders.messages import Message, create_user_prompt
from counterlens.decoders.prompting.renderer import PromptRenderer
from counterlens.images.loading import ImageInput
from tests import chat_templates
from tests.tiny_tokenizers import create_byte_tokenizer, create_sentencepiece_tokenizer

IMAGE = ImageInput(b"never decoded")
QUESTION = create_user_prompt("Why?")
IMAGE_TOKENS = {
    "QWEN2_VL": "<|image_pad|>",
    "QWEN3_VL": "<|image_pad|>",
    "QWEN3_VL_THINKING": "<|image_pad|>",
    "QWEN3_5": "<|image_pad|>",
    "GEMMA3": "<start_of_image>",
    "GEMMA4": "<|image|>",
    "LLAVA": "<image>",
    "LLAVA_NEXT": "<image>",
    "LLAVA_ONEVISION": "<image>",
    "INTERNVL": "<IMG_CONTEXT>",
    "MISTRAL3": "[IMG]",
    "GLM4V": "<|image|>",
    "LFM2_VL": "<image>",
}
CONTROL_TOKENS = {
    "GEMMA4": ["<channel|>"],
    "MISTRAL3": ["[/INST]"],
    "GLM4V": ["<think>", "</think>"],
}


class ConstantModel:
    """Predicts the same token after any prompt."""

    device = "cpu"
    generation_config = SimpleNamespace(eos_token_id=None)

    def __init__(self, token_id):
        self.logits = torch.nn.functional.one_hot(torch.tensor([[token_id]]))

    def __call__(self, **inputs):
        return SimpleNamespace(logits=self.logits)


def create_renderer(template_name, extra_tokens=(), predicted_token="a"):
    control_tokens = [IMAGE_TOKENS[template_name], *CONTROL_TOKENS.get(template_name, []), *extra_tokens]
    if template_name in ("LLAVA", "LLAVA_NEXT", "GEMMA3", "GEMMA4"):
        add_prefix_space = template_name.startswith("LLAVA")
        tokenizer = create_sentencepiece_tokenizer("</s>", control_tokens, add_prefix_space, bos_token="<s>")
    else:
        tokenizer = create_byte_tokenizer("</s>", control_tokens, bos_token="<s>")
    processor = SimpleNamespace(tokenizer=tokenizer, chat_template=getattr(chat_templates, template_name))
    return PromptRenderer(ConstantModel(tokenizer.convert_tokens_to_ids(predicted_token)), processor), tokenizer


@pytest.fixture(scope="module")
def renderers():
    return {name: create_renderer(name)[0] for name in IMAGE_TOKENS}


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["system", "user", "assistant"]),
            st.lists(st.sampled_from(["text", "image", "empty"]), max_size=3),
        ),
        max_size=6,
    )
)
def test_every_template_renders_each_text_and_image_of_any_conversation_once(renderers, turns):
    prompt, expected_texts = [], []
    for role, kinds in turns:
        parts = []
        for kind in kinds:
            parts.append({"text": f"word{len(expected_texts)}.", "image": IMAGE, "empty": ""}[kind])
            if kind == "text":
                expected_texts.append(parts[-1])
        prompt.append(Message(role, tuple(parts)))
    image_count = sum(kinds.count("image") for _, kinds in turns)
    for name, renderer in renderers.items():
        text = renderer.render(tuple(prompt))
        assert sorted(re.findall(r"word\d+\.", text)) == sorted(expected_texts), name
        assert text.count(IMAGE_TOKENS[name]) == image_count, name
        assert "'type'" not in text, name


def test_second_system_message_is_kept_on_qwen3_vl(renderers):
    prompt = (Message("system", ("Be brief.",)), Message("system", ("Use French.",)), *QUESTION)
    assert renderers["QWEN3_VL"].render(prompt).startswith("<|im_start|>system\nBe brief.\n\nUse French.<|im_end|>")


def test_consecutive_user_messages_are_merged_on_gemma3(renderers):
    text = renderers["GEMMA3"].render((*create_user_prompt("Look."), *QUESTION))
    assert text == "<s><start_of_turn>user\nLook.\n\nWhy?<end_of_turn>\n<start_of_turn>model\n"


def test_system_message_opens_the_first_user_message_if_the_template_drops_it():
    template = chat_templates.create_chatml_template(chat_templates.render_parts(""), "message.role != 'system'")
    processor = SimpleNamespace(tokenizer=create_byte_tokenizer("</s>", []), chat_template=template)
    text = PromptRenderer(ConstantModel(0), processor).render((Message("system", ("Be brief.",)), *QUESTION))
    assert text.startswith("<|im_start|>user\nBe brief.\n\nWhy?<|im_end|>")


@pytest.mark.parametrize(
    ("template_name", "expected_yes", "expected_no", "expected_number"),
    [
        ("LLAVA", ["▁Y"], ["▁N"], ["▁", "1"]),
        ("LLAVA_NEXT", ["▁Y"], ["▁N"], ["▁", "1"]),
        ("GEMMA3", ["Y"], ["N"], ["1"]),
        ("GEMMA4", ["Y"], ["N"], ["1"]),
        ("QWEN3_VL", ["Y"], ["N"], ["1"]),
        ("MISTRAL3", ["Y"], ["N"], ["1"]),
        ("GLM4V", ["Y"], ["N"], ["1"]),
    ],
)
def test_first_tokens_of_candidates_are_those_that_follow_the_prompt(
    template_name, expected_yes, expected_no, expected_number
):
    renderer, tokenizer = create_renderer(template_name)
    token_ids = [renderer.tokenize_answer_start(text, first_token_only=True) for text in ("Yes", "No", "12")]
    tokens = [tokenizer.convert_ids_to_tokens(list(ids)) for ids in token_ids]
    assert tokens == [expected_yes, expected_no, expected_number]


def test_llama_test_tokenizer_starts_standalone_candidates_with_a_lone_space():
    _, tokenizer = create_renderer("LLAVA")
    assert tokenizer.tokenize(" Yes")[0] == tokenizer.tokenize(" No")[0] == "▁"


@pytest.mark.parametrize(
    ("template_name", "expected_answer_tail", "expected_thought_tail"),
    [
        ("QWEN3_VL_THINKING", "assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"),
        ("QWEN3_5", "assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"),
        ("GEMMA4", "model\n<|channel>thought\n<channel|>", "model\n<|channel>thought\n"),
        ("GLM4V", "/nothink<|assistant|>\n<think></think>\n", "Why?<|assistant|>\n<think>"),
    ],
)
def test_answer_follows_a_closed_thought_and_thinking_opens_one(
    renderers, template_name, expected_answer_tail, expected_thought_tail
):
    assert renderers[template_name].render(QUESTION).endswith(expected_answer_tail)
    assert renderers[template_name].render(QUESTION, thinking=True).endswith(expected_thought_tail)


@pytest.mark.parametrize("template_name", ["QWEN3_VL", "LFM2_VL", "MISTRAL3"])
def test_thought_markers_in_the_vocabulary_do_not_make_a_thinking_model(template_name):
    renderer, _ = create_renderer(template_name, ["<think>", "</think>"])
    assert renderer.thinking_format is None
    assert renderer.render(QUESTION, thinking=True) == renderer.render(QUESTION)


def test_model_that_opens_a_thought_unprompted_gets_it_closed():
    """Ministral 3 Reasoning and GLM-4.1V do so. The latter also encloses its answer (zai-org/GLM-V, issue 14)."""
    mistral, _ = create_renderer("MISTRAL3", ["[THINK]", "[/THINK]"], "[THINK]")
    assert mistral.render(QUESTION).endswith("[/INST][THINK][/THINK]")
    assert mistral.render(QUESTION, thinking=True).endswith("[/INST][THINK]")
    glm, tokenizer = create_renderer("QWEN2_VL", ["<think>", "</think>", "<answer>", "</answer>"], "<think>")
    assert glm.render(QUESTION).endswith("\n<think></think><answer>")
    assert tokenizer.convert_tokens_to_ids("</answer>") in glm.eos_token_ids


def test_control_token_split_across_two_parts_stays_text(renderers):
    assert "<image>" not in renderers["LLAVA"].render(create_user_prompt("<ima", "ge>"))
