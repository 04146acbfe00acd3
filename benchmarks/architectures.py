"""Which backend each image-text-to-text architecture of the installed transformers takes, and whether it is exact.

Each is built with tiny random weights and put through the checks of `counterlens doctor --precision exact`.

    python -m benchmarks.architectures [MODEL_TYPE ...]
"""

import argparse
import tempfile
import warnings
from collections import Counter
from typing import NamedTuple

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from counterlens.decoders.backends.native import NativeBackend, load_native_backend
from counterlens.decoders.general.input_processor import GeneralInputProcessor
from counterlens.decoders.messages import create_user_prompt
from counterlens.errors import format_error
from counterlens.images.loading import ImageInput
from counterlens.synthesis.starter import draw_demo_image
from tests.tiny_architectures import save_tiny_architecture
from tests.tiny_models import FAMILIES, GENERAL_FAMILIES, RECENT_FAMILIES

MAX_CAUSE_LENGTH = 120
IMAGE_SIZE = (96, 64)
# The tiny SmolVLM has the architecture of the first SmolVLM release.
HANDWRITTEN_MODELS = FAMILIES | RECENT_FAMILIES | GENERAL_FAMILIES
HANDWRITTEN_MODELS["idefics3"] = HANDWRITTEN_MODELS.pop("smolvlm")

KNOWN_CAUSES = {
    "blip": "its generate rewrites the prompt's first and last tokens, so the uncached pass reads another prompt",
    "shieldgemma2": "a safety classifier, whose processor replaces the prompt with one for each policy",
}


class Outcome(NamedTuple):
    status: str  # "fast", "general", "failing", or "not built" if no tiny checkpoint runs in transformers itself
    detail: str


def check_architecture(model_type: str, directory: str) -> Outcome:
    image = ImageInput.from_pil(draw_demo_image().resize(IMAGE_SIZE))
    try:
        if model_type in HANDWRITTEN_MODELS:
            HANDWRITTEN_MODELS[model_type](directory)
        else:
            save_tiny_architecture(directory, model_type)
    except Exception as error:
        return Outcome("not built", format_error(error))
    try:
        model = load_native_backend(directory, "exact", "cpu")
    except Exception as error:
        return Outcome("failing", format_error(error).replace(f"model {directory}: ", ""))
    results = model.run_checks(image)
    model.close()
    for name, result in results.items():
        if result.is_passed(is_exact=True):
            continue
        if result.error.startswith("RuntimeError") and (stock_error := find_stock_error(model, image)):
            return Outcome("not built", stock_error)
        cause = result.error or f"differs by {result.max_difference:.2g}"
        return Outcome("failing", KNOWN_CAUSES.get(model_type, f"{name}: {cause}"))
    max_difference = max(result.max_difference or 0 for result in results.values())
    return Outcome(model.get_model_info().backend, f"{max_difference:.0e}")


def find_stock_error(model: NativeBackend, image: ImageInput) -> str:
    """Return the error of transformers' own `generate`, which shows that the tiny configuration is inconsistent."""
    loaded_model = model.engine.adapter
    inputs = GeneralInputProcessor(loaded_model).create_inputs(create_user_prompt(image, "Why?"))
    try:
        loaded_model.model.generate(**inputs.tensors, max_new_tokens=2)
    except RuntimeError as error:
        return format_error(error)
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES))
    model_types = parser.parse_args().model_types
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    status_counts: Counter[str] = Counter()
    print("| Architecture | Backend | Largest difference, or cause |\n|---|---|---|")
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as directory:
            outcome = check_architecture(model_type, directory)
        status_counts[outcome.status] += 1
        print(
            f"| {model_type} | {outcome.status} | {outcome.detail[:MAX_CAUSE_LENGTH].replace('|', '/')} |", flush=True
        )
    counts = ", ".join(f"{count} {status}" for status, count in sorted(status_counts.items()))
    print(f"\ntransformers {transformers.__version__}: {counts}")


if __name__ == "__main__":
    main()
