"""Short chat templates with those traits of the real ones that affect a prompt.

Each comment names the public copy of the real template in which the traits were read. "trl" is trl/chat_templates in
huggingface/trl, "llama.cpp" is models/templates in ggml-org/llama.cpp, and "transformers" is the family's conversion
script in huggingface/transformers.
"""

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_RAISE_UNLESS_ALTERNATING = (
    "{% if (message.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}"
)
_SPLIT_SYSTEM_MESSAGE = (
    "{% set system = messages[0] if messages[0].role == 'system' %}"
    "{% set turns = messages[1:] if system else messages %}"
)


def render_parts(image_text, text_filter=""):
    text = "part.text" + text_filter
    return (
        f"{{% for part in message.content %}}{{{{ {text} if part.type == 'text' else {image_text!r} }}}}{{% endfor %}}"
    )


def render_images_first(image_text):
    images = f"{{{{ {image_text!r} * (message.content | selectattr('type', 'eq', 'image') | list | length) }}}}"
    return images + render_parts("")


def create_chatml_template(content, condition="true", generation_prompt=""):
    return (
        f"{{% for message in messages %}}{{% if {condition} %}}<|im_start|>{{{{ message.role }}}}\n"
        f"{content}<|im_end|>\n{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{generation_prompt}{{% endif %}}"
    )


def create_plain_role_template(image_text, end_of_turn):
    """Any roles in any order, and a generation prompt that ends in a colon, as in SmolVLM's own template."""
    return (
        f"{{% for message in messages %}}{{{{ message.role }}}}:{render_parts(image_text)}{end_of_turn}{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


# Plain ChatML, which renders any roles.
QWEN2_VL = create_chatml_template(render_parts(QWEN_IMAGE))

# trl, qwen3_vl.jinja: a system message after the first message, and images outside user messages, are dropped.
_QWEN3_VL_CONTENT = (
    f"{{% if message.role == 'user' %}}{render_parts(QWEN_IMAGE)}{{% else %}}{render_parts('')}{{% endif %}}"
)
_QWEN3_VL_CONDITION = "loop.first or message.role != 'system'"
QWEN3_VL = create_chatml_template(_QWEN3_VL_CONTENT, _QWEN3_VL_CONDITION)

# llama.cpp, Qwen3.5-0.8B.jinja, with its thinking branch as the only one: the thought is always open.
QWEN3_VL_THINKING = create_chatml_template(_QWEN3_VL_CONTENT, _QWEN3_VL_CONDITION, "<think>\n")

# llama.cpp, Qwen3.5-0.8B.jinja: a late system message or the lack of a user message raises an error, and
# `enable_thinking` selects an open or an empty thought.
QWEN3_5 = (
    "{% if 'system' in messages[1:] | map(attribute='role') or 'user' not in messages | map(attribute='role') %}"
    "{{ raise_exception('misplaced system message, or no user message') }}{% endif %}"
) + create_chatml_template(
    render_parts(QWEN_IMAGE),
    generation_prompt="<think>\n{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}",
)

# trl, gemma3_training.jinja: only the first part of a leading system message is kept, inside the first user turn.
# Roles must alternate, texts are trimmed, and the template writes the BOS token.
GEMMA3 = (
    f"{{{{ bos_token }}}}{_SPLIT_SYSTEM_MESSAGE}{{% for message in turns %}}{_RAISE_UNLESS_ALTERNATING}"
    "<start_of_turn>{{ 'user' if message.role == 'user' else 'model' }}\n"
    "{{ system.content[0].text + '\\n\\n' if system and loop.first }}"
    f"{render_parts('<start_of_image>', ' | trim')}<end_of_turn>\n{{% endfor %}}<start_of_turn>model{{{{ '\\n' }}}}"
)
GEMMA3N = GEMMA3.replace("<start_of_image>", "<image_soft_token>")

# llama.cpp, google-gemma-4-31B-it.jinja: system content must be a string. Thinking adds a token to the system turn
# and leaves the opening marker to the model. Without it, an empty thought is written.
GEMMA4 = (
    f"{{{{ bos_token }}}}{_SPLIT_SYSTEM_MESSAGE}{{% if system or enable_thinking %}}<|turn>system\n"
    "{{ '<|think|>' if enable_thinking }}{{ system.content | trim if system }}<turn|>\n{% endif %}"
    "{% for message in turns %}<|turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    f"{render_parts('<|image|>', ' | trim')}<turn|>\n{{% endfor %}}<|turn>model\n"
    "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}"
)

# trl, llava_next.jinja: images precede their turn's text, only the first part of a system or assistant message is
# kept, a space precedes the assistant's text, and the BOS token is left to the tokenizer.
LLAVA_NEXT = (
    "{% for message in messages %}{% if message.role == 'user' %}"
    f"[INST] {render_images_first('<image>\n')} [/INST]"
    "{% elif message.role == 'system' %}<<SYS>>{{ message.content[0].text }}<</SYS>>"
    "{% else %}{{ ' ' + message.content[0].text }}</s> {% endif %}{% endfor %}"
)

# The same traits, with Vicuna's role names.
LLAVA = (
    "{% for message in messages %}{{ message.role | upper + ': ' if message.role != 'system' }}"
    f"{render_images_first('<image>\n')} {{% endfor %}}ASSISTANT:"
)

# transformers, convert_llava_onevision_weights_to_hf.py: images precede their turn's text.
LLAVA_ONEVISION = create_chatml_template(render_images_first("<image>\n"))

# transformers, convert_internvl_weights_to_hf.py: any roles, and a line break after each image.
INTERNVL = create_chatml_template(render_parts("<IMG_CONTEXT>\n"))

# llama.cpp, mistralai-Ministral-3-14B-Reasoning-2512.jinja: roles must alternate, an empty assistant message raises
# an error, there is no generation prompt, and no space precedes the assistant's text.
MISTRAL3 = (
    f"{{{{ bos_token }}}}{_SPLIT_SYSTEM_MESSAGE}"
    "{% if system %}[SYSTEM_PROMPT]{{ system.content | map(attribute='text') | join }}[/SYSTEM_PROMPT]{% endif %}"
    f"{{% for message in turns %}}{_RAISE_UNLESS_ALTERNATING}"
    "{{ raise_exception('empty message') if not message.content }}"
    f"{{% if message.role == 'user' %}}[INST]{render_parts('[IMG]')}[/INST]"
    f"{{% else %}}{render_parts('')}{{{{ eos_token }}}}{{% endif %}}{{% endfor %}}"
)

# trl, glm4moe.jinja, the text-only sibling: turns have no end marker, a line break precedes the assistant's text,
# and the model opens its own thought unless `enable_thinking` is false.
GLM4V = (
    "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>\n"
    "{{ '<think></think>\\n' if message.role == 'assistant' }}"
    f"{render_parts('<|begin_of_image|><|image|><|end_of_image|>')}"
    "{{ '/nothink' if message.role == 'user' and enable_thinking is false }}{% endfor %}"
    "<|assistant|>{{ '\\n<think></think>' if enable_thinking is false }}"
)

# llama.cpp, LFM2.5-VL.jinja: the template writes the BOS token, and mentions </think> though the model does not think.
LFM2_VL = "{{ bos_token }}" + create_chatml_template(render_parts("<image>", ".split('</think>')[-1]"))
