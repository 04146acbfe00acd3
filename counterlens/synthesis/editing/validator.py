"""CoBRa's visual validator, which checks that an edited region shows what the edited scene graph states.

It compares a description's score after the edit with its score before. A model's prior against blue bananas lowers
both scores equally, so a correct but improbable counterfactual passes.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from PIL import Image, ImageOps
from transformers import AutoModel, AutoProcessor

from counterlens.agents.prompts import PromptTemplates
from counterlens.decoders.base import CandidateScorer
from counterlens.decoders.messages import create_user_prompt
from counterlens.errors import SetupError
from counterlens.images.loading import ImageInput
from counterlens.programs.inflection import get_article
from counterlens.runtime.caches import MIB, MemoryCache
from counterlens.runtime.compute_thread import run_on_compute_thread
from counterlens.runtime.hub import load_pretrained, load_pretrained_model
from counterlens.synthesis.editing.canvas import get_box
from counterlens.synthesis.editing.editors import Erase, Insert, Mirror, Recolor
from counterlens.synthesis.editing.rules import GraphEdit

DEFAULT_MIN_LOGIT_SHIFT = 1.0
SIGLIP_MIN_LOGIT_SHIFT = 4.5  # fitted by benchmarks/validator.py


class ImageTextScorer(Protocol):
    """Scores how well a description matches an image."""

    def score_description(self, image: Image.Image, description: str) -> float:
        """Return a logit that increases with the evidence that `image` shows `description`, such as "a red car"."""


@dataclass(frozen=True)
class VqaScorer:
    """An `ImageTextScorer` that asks the vision-language `model` a yes/no question."""

    model: CandidateScorer

    def score_description(self, image: Image.Image, description: str) -> float:
        """Return the log-odds of "Yes" to whether `image` shows `description`."""
        prompt = create_user_prompt(ImageInput.from_pil(image), PromptTemplates().fill("validate", thing=description))
        yes_logprob, no_logprob = self.model.score_candidates([(prompt, ["Yes", "No"])])[0]
        return yes_logprob - no_logprob


class ClipScorer:
    """An `ImageTextScorer` that uses the CLIP or SigLIP model `model_name`, as in the paper.

    Attributes:
        min_logit_shift: The `EditValidator` threshold that suits the model.
    """

    def __init__(self, model_name: str) -> None:
        self._model = load_pretrained_model(AutoModel, model_name)
        if not hasattr(self._model, "logit_scale"):
            raise SetupError(f"validator {model_name}: not a CLIP or SigLIP model")
        self._processor = load_pretrained(AutoProcessor.from_pretrained, model_name)
        is_siglip = self._model.config.model_type.startswith("siglip")
        self.min_logit_shift = SIGLIP_MIN_LOGIT_SHIFT if is_siglip else DEFAULT_MIN_LOGIT_SHIFT
        self._embed_text = lru_cache(maxsize=1024)(self._compute_text_embedding)
        self._image_embeddings: MemoryCache[torch.Tensor] = MemoryCache(4 * MIB)

    def score_description(self, image: Image.Image, description: str) -> float:
        """Return the similarity logit of `image` and a caption of `description`, without SigLIP's constant bias."""
        return run_on_compute_thread(lambda: self._compute_similarity(image, f"a photo of {description}"))

    @torch.inference_mode()
    def _compute_similarity(self, image: Image.Image, text: str) -> float:
        cosine = torch.cosine_similarity(self._embed_image(image), self._embed_text(text))
        return float(cosine * self._model.logit_scale.exp())

    def _embed_image(self, image: Image.Image) -> torch.Tensor:
        """Cached, because every edit of an entity is compared with the same crop of the original."""
        key = image.size, hashlib.sha256(image.tobytes()).digest()
        embedding = self._image_embeddings.get(key)
        if embedding is None:
            inputs = self._processor(images=[image], return_tensors="pt")
            embedding = self._model.get_image_features(**inputs).pooler_output.clone()
            self._image_embeddings.put(key, embedding, embedding.nbytes)
        return embedding

    def _compute_text_embedding(self, text: str) -> torch.Tensor:
        # SigLIP was trained on padded text, and pools the last position.
        length = self._model.config.text_config.max_position_embeddings
        inputs = self._processor(
            text=[text], padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        return self._model.get_text_features(**inputs).pooler_output


@dataclass(frozen=True)
class EditValidator:
    """Validates edited images with `scorer`, whose score must shift by at least `min_logit_shift`."""

    scorer: ImageTextScorer
    min_logit_shift: float = DEFAULT_MIN_LOGIT_SHIFT

    def is_valid(self, original: Image.Image, edited: Image.Image, edits: Sequence[GraphEdit]) -> bool:
        """Return whether each operation of `edits` shifts its score enough from `original` to `edited`."""
        return all(shift >= self.min_logit_shift for shift in self.compute_logit_shifts(original, edited, edits))

    def compute_logit_shifts(
        self, original: Image.Image, edited: Image.Image, edits: Sequence[GraphEdit]
    ) -> Iterator[float]:
        """Yield each operation's score change from `original` to `edited`, signed so that `edits` predict a rise."""
        for operation in (operation for edit in edits for operation in edit.operations):
            match operation:
                case Mirror():
                    original = ImageOps.mirror(original)
                    continue
                case Erase(entity) | Insert(entity, _):
                    phrase = entity.name
                case Recolor(entity, color):
                    phrase = f"{color} {entity.name}"
            region = get_box(entity).expand(0.25).to_pixels(edited.size)
            description = get_article(entity.name, phrase) + phrase
            original_score = self.scorer.score_description(original.crop(region), description)
            edited_score = self.scorer.score_description(edited.crop(region), description)
            yield original_score - edited_score if isinstance(operation, Erase) else edited_score - original_score
