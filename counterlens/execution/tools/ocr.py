"""Optical character recognition: the `TextRecognizer` protocol, and its default implementation on RapidOCR."""

import logging
import re
import threading
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from counterlens.errors import SetupError, format_error
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB, MemoryCache

logger = logging.getLogger(__name__)

DETECTION_MODEL = "PP-OCRv6_det_small.onnx"
RECOGNITION_MODEL = "PP-OCRv6_rec_small.onnx"
MIN_DETECTION_EDGE = 800
MAX_DETECTION_EDGE = 1280
MAX_UPSCALE = 2.0
MAX_RECOGNITION_EDGE = 3200
MIN_CONFIDENCE = 0.5
RETRY_CONFIDENCE = 0.8  # below this, a span may be upside down
_STRIDE = 32  # of the detection model
_SPAN_BYTES = 512  # an upper estimate, for the cache
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# The model reads an emblem or a screw between the groups of a serial number as a symbol. A time is not such a code.
_SPLIT_CODE = re.compile(r"(?!\d\d?:\d\d ?[AP]M$)(?=.*[A-Z])(?=.*\d)[A-Z\d]{0,3}[:=·][A-Z\d-]{3,8}")


class TextSpan(NamedTuple):
    """A run of text on one line.

    Attributes:
        text: The characters, as printed.
        box: Their bounding box.
        confidence: The recognizer's probability that `text` is correct.
    """

    text: str
    box: Box
    confidence: float = 1.0


class TextRecognizer(Protocol):
    """Finds and reads the text in an image. Implementations must be safe to call from several threads."""

    def recognize(self, image: ImageInput) -> Sequence[TextSpan]:
        """Return the text in `image`, in any order. It is called for every question, so cache the result."""


class RapidOcrRecognizer:
    """Implements `TextRecognizer` on the CPU, with the PP-OCR models in RapidOCR's wheel. It uses no network.

    Args:
        num_threads: The number of threads of ONNX Runtime.
    """

    def __init__(self, num_threads: int = 1) -> None:
        self._engine = _load_engine(num_threads)
        self._lock = threading.Lock()  # the engine is not thread-safe
        self._spans: MemoryCache[list[TextSpan]] = MemoryCache(32 * MIB)

    def recognize(self, image: ImageInput) -> list[TextSpan]:
        """Return the text in `image`. The result is cached by the image's digest."""
        spans = self._spans.get(image.digest)
        if spans is not None:
            logger.debug("text cache hit for %s", image.name)
            return spans
        with self._lock:
            spans = self._spans.get(image.digest)  # another thread may have held the lock for the same image
            if spans is None:
                spans = self._recognize_pixels(image.decode(MAX_RECOGNITION_EDGE))
                self._spans.put(image.digest, spans, _SPAN_BYTES * (len(spans) + 1))
            return spans

    def _recognize_pixels(self, pixels: Image.Image) -> list[TextSpan]:
        longest_edge = max(pixels.size)
        upscaled_edge = min(MAX_UPSCALE * longest_edge, MIN_DETECTION_EDGE)
        detection_edge = min(max(longest_edge, upscaled_edge), MAX_DETECTION_EDGE)
        all_corners = self._detect_corners(pixels, detection_edge)
        if not len(all_corners):
            return []
        crops = self._engine.crop_text_regions(_convert_to_bgr(pixels), all_corners)
        spans = [
            TextSpan(_clean_text(text), _create_box(corners, pixels.size), confidence)
            for corners, (text, confidence) in zip(all_corners, self._recognize_crops(crops), strict=True)
        ]
        return [span for span in spans if span.text and span.confidence >= MIN_CONFIDENCE]

    def _detect_corners(self, pixels: Image.Image, edge: float) -> np.ndarray:
        """Return the corners of each span, [spans, 4, 2], in the coordinates of `pixels`."""
        scale = edge / max(pixels.size)
        width, height = (max(round(length * scale / _STRIDE), 1) * _STRIDE for length in pixels.size)
        resized = pixels.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0)
        output = self._engine(_convert_to_bgr(resized))
        if output.boxes is None:
            return np.empty((0, 4, 2), np.float32)
        return (output.boxes * (pixels.width / width, pixels.height / height)).astype(np.float32)

    def _recognize_crops(self, crops: list[np.ndarray]) -> list[tuple[str, float]]:
        """Return the text and confidence of each crop. A doubtful crop is also tried upside down."""
        output = self._engine.recognize_txt(crops)
        results = list(zip(output.txts, output.scores, strict=True))
        doubtful_indices = [index for index, (_, confidence) in enumerate(results) if confidence < RETRY_CONFIDENCE]
        if doubtful_indices:
            rotated = self._engine.recognize_txt([np.rot90(crops[index], 2) for index in doubtful_indices])
            for index, text, confidence in zip(doubtful_indices, rotated.txts, rotated.scores, strict=True):
                # A short text, such as "6", is also plausible upside down.
                if confidence >= RETRY_CONFIDENCE and len(text) > 3:
                    results[index] = (text, confidence)
        return results


@cache
def load_recognizer() -> RapidOcrRecognizer:
    """Return the default recognizer, with as many threads as torch has. All graphs share it and its cache."""
    import torch

    return RapidOcrRecognizer(torch.get_num_threads())


def _load_engine(num_threads: int) -> Any:
    try:
        from rapidocr import RapidOCR

        model_directory = files("rapidocr") / "models"
    except (ImportError, OSError) as error:
        raise SetupError(f"text recognition cannot load: {format_error(error)}; reinstall rapidocr") from error
    return RapidOCR(
        params={
            "Global.log_level": "error",
            # Calling the engine only detects, at the size that it is given.
            "Global.use_cls": False,
            "Global.use_rec": False,
            "Global.use_preprocess_img": False,
            "Global.use_vertical_padding": False,
            "Det.limit_type": "max",
            "Det.limit_side_len": MAX_DETECTION_EDGE,
            # With explicit paths, RapidOCR never downloads.
            "Det.model_path": str(model_directory / DETECTION_MODEL),
            "Rec.model_path": str(model_directory / RECOGNITION_MODEL),
            # No batching and little padding: a span's text then does not depend on the others, and short ones are fast.
            "Rec.rec_batch_num": 1,
            "Rec.rec_img_shape": [3, 48, 96],
            "EngineConfig.onnxruntime.intra_op_num_threads": num_threads,
        }
    )


def _clean_text(text: str) -> str:
    if not re.search(r"[\u3040-\u9fff]", text):  # full-width punctuation belongs only in Chinese and Japanese
        text = text.translate(_FULL_WIDTH_TO_ASCII)
    text = text.strip()
    return re.sub("[:=·]", " ", text).strip() if _SPLIT_CODE.fullmatch(text) else text


def _convert_to_bgr(pixels: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(pixels)[..., ::-1])


def _create_box(corners: np.ndarray, size: tuple[int, int]) -> Box:
    left, top = corners.min(axis=0).tolist()
    right, bottom = corners.max(axis=0).tolist()
    return Box.from_pixels(left, top, right - left, bottom - top, size)
