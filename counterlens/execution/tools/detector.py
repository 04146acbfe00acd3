"""The default object detector: DETR for the classes that it knows, and OWL-ViT for any phrase."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from counterlens.decoders.model_cache import ModelCache
from counterlens.execution.tools.base import Detection
from counterlens.execution.tools.calibration import DETR_MODEL, OWLVIT_MODEL, TOOL_CALIBRATION
from counterlens.execution.tools.detr import Detr
from counterlens.execution.tools.owlvit import OwlVit
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.programs.ontology import get_category_members, get_hypernym_path
from counterlens.runtime.caches import MIB, MemoryCache
from counterlens.runtime.compute_thread import DynamicBatcher, run_on_compute_thread
from counterlens.runtime.executors import run_on_temporary_thread

logger = logging.getLogger(__name__)

GPU_BATCH_SIZE = 16
MAX_OWLVIT_REGIONS = 40
MIN_CLASS_PROBABILITY = 0.1
MIN_RELATIVE_PROBABILITY = 0.05  # of a detection, against the phrase's best one
# The calibration is fitted on each phrase's best region. OWL-ViT's other regions are right less often at equal score.
RUNNER_UP_PENALTY = 0.7
SUBCLASS_MARGIN = 0.3
DUPLICATE_IOU = 0.6
DUPLICATE_COVERAGE = 0.8

# How a phrase relates to DETR's classes: it is one, it is a kind of one, DETR missed it, or DETR cannot know it.
RegionKind = Literal["class", "subclass", "missed", "open"]


class EncodedImage(NamedTuple):
    """What both models computed for one image. Any phrase can be scored from it."""

    owlvit_features: Tensor
    owlvit_boxes: Tensor
    class_probabilities: Tensor
    detr_boxes: Tensor


@dataclass(frozen=True)
class ScoredRegions:
    """Candidate `boxes` [regions, 4] of one `kind`, with the `features` [regions, inputs] that are calibrated."""

    kind: RegionKind
    boxes: Tensor
    features: Tensor


class Detector:
    """An `ObjectDetector` that combines `owlvit` and `detr`. Each image is encoded once.

    OWL-ViT alone misses many people and merges adjacent instances. DETR alone knows 80 classes.
    """

    def __init__(self, owlvit: OwlVit, detr: Detr) -> None:
        self._owlvit = owlvit
        self._detr = detr
        self._class_indices = {get_hypernym_path(label)[0]: index for label, index in detr.class_indices.items()}
        self._encoded_images: MemoryCache[EncodedImage] = MemoryCache(192 * MIB)
        self._encode_in_batch = DynamicBatcher(self._encode_batch)

    def detect(self, images: Sequence[ImageInput], phrases: Sequence[str]) -> list[list[Detection]]:
        """Return, for each of `images`, the detections of all `phrases`, each phrase's most probable first."""
        detections = []
        for image in images:
            regions_by_phrase = self.score_regions(image, phrases)
            detections.append([item for phrase in phrases for item in _calibrate(phrase, regions_by_phrase[phrase])])
        return detections

    def score_regions(self, image: ImageInput, phrases: Sequence[str]) -> dict[str, list[ScoredRegions]]:
        """Return the uncalibrated candidate regions of `image` for each of `phrases`."""
        return run_on_compute_thread(partial(self._score_regions, self._encode(image), phrases)) if phrases else {}

    @torch.inference_mode()
    def _score_regions(self, encoded: EncodedImage, phrases: Sequence[str]) -> dict[str, list[ScoredRegions]]:
        class_names = {phrase: self._find_class_name(phrase) for phrase in phrases}
        alternatives = {phrase: _get_alternatives(phrase, class_names[phrase]) for phrase in phrases}
        texts = list(dict.fromkeys([*phrases, *(name for names in alternatives.values() for name in names)]))
        logits = dict(zip(texts, self._owlvit.score_phrases(encoded.owlvit_features, texts).T, strict=True))
        regions = {}
        for phrase in phrases:
            class_name = class_names[phrase]
            if class_name is None:
                regions[phrase] = [_select_owlvit_regions("open", encoded, logits[phrase])]
                continue
            alternative_logits = [logits[name] for name in alternatives[phrase]]
            regions[phrase] = [
                _select_detr_regions(encoded, self._class_indices[class_name], logits[phrase], alternative_logits),
                _select_owlvit_regions("missed", encoded, logits[phrase]),
            ]
        return regions

    def _find_class_name(self, phrase: str) -> str | None:
        return next((name for name in get_hypernym_path(phrase) if name in self._class_indices), None)

    def _encode(self, image: ImageInput) -> EncodedImage:
        return self._encoded_images.get(image.digest) or self._encode_in_batch(image)

    @torch.inference_mode()
    def _encode_batch(self, images: list[ImageInput]) -> list[EncodedImage]:
        """Encode the `images` that waited together. A CPU gains nothing from a batch, and would need its memory."""
        encoded = {image.digest: cached for image in images if (cached := self._encoded_images.get(image.digest))}
        new_images = {image.digest: image for image in images if image.digest not in encoded}
        logger.debug("Detector cache: %d hits, %d misses", len(encoded), len(new_images))
        batch_size = 1 if self._owlvit.device.type == "cpu" else GPU_BATCH_SIZE
        for batch in batched(new_images.values(), batch_size, strict=False):
            features, boxes = self._owlvit.encode_regions(
                torch.cat([self._owlvit.preprocess(image) for image in batch])
            )
            for index, image in enumerate(batch):
                detr_outputs = self._detr.predict(self._detr.preprocess(image))
                encoded[image.digest] = result = EncodedImage(
                    features[index].clone(), boxes[index].clone(), *detr_outputs
                )
                self._encoded_images.put(image.digest, result, sum(tensor.nbytes for tensor in result))
        return [encoded[image.digest] for image in images]

    def close(self) -> None:
        """Let the models be freed as soon as nothing references this detector."""
        _detector_cache.release(self)


def _get_alternatives(phrase: str, class_name: str | None) -> list[str]:
    """Return the other things that a box of DETR's class may be, if `phrase` is narrower than that class."""
    name = get_hypernym_path(phrase)[0]
    if class_name is None or name == class_name:
        return []
    return [class_name, *(member for member in get_category_members(class_name) if member != name)]


def _select_owlvit_regions(kind: RegionKind, encoded: EncodedImage, logits: Tensor) -> ScoredRegions:
    top_logits, indices = logits.topk(1 if kind == "missed" else min(MAX_OWLVIT_REGIONS, len(logits)))
    return ScoredRegions(kind, encoded.owlvit_boxes[indices], top_logits[:, None])


def _select_detr_regions(
    encoded: EncodedImage, class_index: int, logits: Tensor, alternative_logits: list[Tensor]
) -> ScoredRegions:
    """Return DETR's boxes of a class. For a narrower phrase, the best-matching OWL-ViT region scores each."""
    probabilities = encoded.class_probabilities[:, class_index]
    is_candidate = probabilities > MIN_CLASS_PROBABILITY
    boxes = encoded.detr_boxes[is_candidate]
    features = [probabilities[is_candidate].logit(1e-4)]
    if not alternative_logits:  # OWL-ViT scores small instances low, so it would only lose them
        return ScoredRegions("class", boxes, torch.stack(features, 1))
    overlaps = box_iou(boxes, encoded.owlvit_boxes).nan_to_num()
    is_match = overlaps >= overlaps.amax(1, keepdim=True).clamp(max=0.5)
    matched_logits, matched_indices = logits.where(is_match, -torch.inf).max(1)
    features.append(matched_logits)
    features.append(matched_logits - torch.stack(alternative_logits)[:, matched_indices].amax(0))
    return ScoredRegions("subclass", boxes, torch.stack(features, 1))


def _apply_calibration(kind: RegionKind, features: Tensor) -> Tensor:
    *weights, bias = TOOL_CALIBRATION["detector"][kind]
    return features @ torch.tensor(weights, dtype=torch.float32) + bias


def _calibrate(phrase: str, region_groups: list[ScoredRegions]) -> list[Detection]:
    """Return the regions as detections with calibrated probabilities, without duplicates."""
    candidates = []
    for regions in region_groups:
        logits = _apply_calibration(regions.kind, regions.features)
        if regions.kind != "class" and len(logits):
            logits -= RUNNER_UP_PENALTY * (logits.max() - logits)
        if regions.kind == "subclass":  # no more probable than that the box is of the class at all
            logits = logits.minimum(_apply_calibration("class", regions.features[:, :1]) + SUBCLASS_MARGIN)
        from_detr = regions.kind in ("class", "subclass")
        for box, probability in zip(regions.boxes.tolist(), logits.sigmoid().tolist(), strict=True):
            candidates.append((Detection(phrase, Box(*box), probability), from_detr))
    candidates.sort(key=lambda candidate: -candidate[0].probability)

    detections: list[Detection] = []
    for candidate, from_detr in candidates:
        if candidate.probability < MIN_RELATIVE_PROBABILITY * candidates[0][0].probability:
            break
        # DETR separates instances that occlude each other. OWL-ViT also boxes the parts of one instance.
        if from_detr:
            is_duplicate = any(candidate.box.compute_iou(kept.box) > DUPLICATE_IOU for kept in detections)
        else:
            is_duplicate = any(candidate.box.compute_overlap(kept.box) > DUPLICATE_COVERAGE for kept in detections)
        if not is_duplicate:
            detections.append(candidate)
    return detections


_detector_cache: ModelCache[Detector] = ModelCache(max_idle_models=1)


def load_detector(device: torch.device, exact: bool) -> Detector:
    """Return the default detector on `device`, in fp32 if `exact`. Callers in one process share it."""

    def load_models() -> Detector:
        return Detector(OwlVit.load(OWLVIT_MODEL, device, exact), Detr.load(DETR_MODEL, device))

    return _detector_cache.get_or_load((device, exact), lambda: run_on_temporary_thread(load_models))
