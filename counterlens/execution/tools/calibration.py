"""The default tools' checkpoints and fitted constants. `python -m benchmarks.fit_tools` writes the constants."""

import json
from typing import Any

from counterlens.runtime.files import read_package_text

OWLVIT_MODEL = "google/owlvit-base-patch32"
DETR_MODEL = "facebook/detr-resnet-50"
TOOL_CALIBRATION: dict[str, Any] = json.loads(read_package_text(__package__, "calibration.json"))
