"""RED with transformers alone: the baseline for speed, and the tests' oracle."""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor


class StockBaseline:
    """Runs the unmodified model `name`. A prompt is the parts of one user turn: texts and PIL images."""

    def __init__(self, name, device="cpu", dtype=torch.float32, **image_options):
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, use_kernels=False).to(device)
        self.processor = AutoProcessor.from_pretrained(name)
        self.processor.tokenizer.padding_side = "left"
        self.image_options = image_options

    def create_inputs(self, *prompts):
        """Return the processor's padded batch for `prompts`."""
        texts = [self._apply_chat_template(parts) for parts in prompts]
        images = [[part for part in parts if not isinstance(part, str)] for parts in prompts]
        options = {"images": images, "images_kwargs": self.image_options} if any(images) else {}
        needs_bos = not texts[0].startswith(self.processor.tokenizer.bos_token or "")
        inputs = self.processor(text=texts, padding=True, add_special_tokens=needs_bos, return_tensors="pt", **options)
        return inputs.to(self.model.device)

    def generate(self, *prompts, max_tokens, **options):
        """Return the greedy token ids for each of `prompts`, which run as one batch."""
        inputs = self.create_inputs(*prompts)
        output = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, **options)
        return output[:, inputs["input_ids"].shape[1] :].tolist()

    def generate_with_guidance(self, image_prompt, rationale_prompt, weight, max_tokens):
        """Return RED's greedy token ids: guidance of 1 / (1 + `weight`) against the rationale has the same argmax."""
        return self.generate_batch_with_guidance([image_prompt], [rationale_prompt], weight, max_tokens)[0]

    def generate_batch_with_guidance(self, image_prompts, rationale_prompts, weight, max_tokens):
        """Like `generate_with_guidance`, for one batch."""
        negative_inputs = self.create_inputs(*rationale_prompts)
        return self.generate(
            *image_prompts,
            max_tokens=max_tokens,
            guidance_scale=1 / (1 + weight),
            negative_prompt_ids=negative_inputs["input_ids"],
            negative_prompt_attention_mask=negative_inputs["attention_mask"],
        )

    def decode_tokens(self, token_ids):
        """Return the text of `token_ids`."""
        return self.processor.decode(token_ids, skip_special_tokens=True).strip()

    def _apply_chat_template(self, parts):
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        return self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
