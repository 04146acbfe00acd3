"""A profile holds the constants that were fitted for one model. `auto` runs without one, on generic constants."""

import json
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, ValidationError

from counterlens.agents.candidates import QuestionType
from counterlens.agents.decision import Calibrator
from counterlens.errors import SetupError, format_error
from counterlens.execution.values import EvidenceSource
from counterlens.graph.state import SUPPLIED
from counterlens.runtime.files import read_text

OWN = "own"  # the answering model as its own rationale writer
DEFAULT_RATIONALE_WEIGHTS = {OWN: 0.5, SUPPLIED: 4.0}
DEFAULT_REMOTE_RATIONALE_WEIGHT = 2.0
GENERIC_PROFILE_NAME = "generic.json"

# The question forms of format 1, by the calibrator that takes their place.
_FORMAT_1_DIRECT_FORMS = {"exists": "boolean", "choice": "choice", "number": "number", "open": "phrase"}
_FORMAT_1_EVIDENCE_FORMS = {
    "exists": "boolean/presence",
    "is there": "boolean/position",
    "has value": "boolean/color",
    "holds": "boolean/model",
    "side": "choice/position",
    "which value": "choice/color",
    "choice": "choice/model",
    "color": "phrase/color",
    "number": "number/count",
}


class Profile(BaseModel):
    """The fitted constants of one model.

    Attributes:
        format: The version of the file format.
        model: The model's name, for people to read.
        fingerprint: Identifies the model's weights, wherever they are stored.
        rationale_weights: λ by writer: "own", "supplied" or a remote model's name.
        shots: The number of example pairs in a prompt.
        direct: The calibrator of the image stream alone, by question type.
        evidence: The calibrator of the image stream with step evidence, by "question type/evidence source".
        early_exit_threshold: A direct answer that is this confident, and presupposes nothing, ends the run.
        own_rationale_threshold: An unplanned answer that is less confident gets the model's own rationale.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format: Literal[2] = 2
    model: str = ""
    fingerprint: str = ""
    rationale_weights: dict[str, NonNegativeFloat] = {}
    shots: int = Field(default=2, ge=0, le=32)
    direct: dict[str, Calibrator] = {}
    evidence: dict[str, Calibrator] = {}
    early_exit_threshold: float = Field(default=0.97, ge=0, le=1)
    own_rationale_threshold: float = Field(default=0.0, ge=0, le=1)

    def get_rationale_weight(self, writer: str) -> float:
        """Return the λ for a rationale in words by `writer`."""
        return (DEFAULT_RATIONALE_WEIGHTS | self.rationale_weights).get(writer, DEFAULT_REMOTE_RATIONALE_WEIGHT)

    def get_direct_calibrator(self, question_type: QuestionType) -> Calibrator:
        """Return the calibrator for an answer of `question_type` from the image stream alone."""
        return self.direct.get(question_type) or load_generic_profile().direct.get(question_type, Calibrator())

    def get_evidence_calibrator(self, question_type: QuestionType, source: EvidenceSource) -> Calibrator:
        """Return the calibrator for an answer of `question_type` with evidence from `source`."""
        key = get_calibrator_key(question_type, source)
        if calibrator := self.evidence.get(key) or load_generic_profile().evidence.get(key):
            return calibrator
        direct = self.get_direct_calibrator(question_type)
        return direct.model_copy(update={"scale": direct.scale / 2, "weight": 2.0})


def get_calibrator_key(question_type: QuestionType, source: EvidenceSource) -> str:
    """Return the key in `Profile.evidence` for `question_type` and `source`."""
    return f"{question_type}/{source}"


@cache
def load_generic_profile() -> Profile:
    """Return the constants that serve any model, and fill the gaps of a fitted profile."""
    return Profile.model_validate_json((files(__package__) / "profiles" / GENERIC_PROFILE_NAME).read_bytes())


def find_shipped_profile(fingerprint: str) -> Profile:
    """Return the shipped profile for the weights with `fingerprint`, or an empty one."""
    for file in (files(__package__) / "profiles").iterdir():
        profile = Profile.model_validate_json(file.read_bytes())
        if fingerprint and profile.fingerprint == fingerprint:
            return profile
    return Profile()


def read_profile(path: Path) -> Profile:
    """Read the profile file at `path`, in format 1 or 2."""
    text = read_text(path)
    try:
        fields = json.loads(text)
        version = fields.get("format", 1 if "routing" in fields else 2)
        if isinstance(version, int) and version > 2:
            raise SetupError(
                f"profile {path}: has format {version}, and this version reads 1 and 2; upgrade counterlens"
            )
        return Profile.model_validate(_migrate_format_1(fields) if version == 1 else fields)
    except (ValidationError, ValueError, TypeError, AttributeError) as error:
        raise SetupError(f"profile {path}: {format_error(error)}") from error


def _migrate_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    migrated = {name: value for name, value in fields.items() if name != "routing"} | {"format": 2}
    if routing := fields.get("routing"):
        migrated["direct"] = _migrate_calibrators(routing.get("glances", {}), _FORMAT_1_DIRECT_FORMS)
        migrated["evidence"] = _migrate_calibrators(routing.get("with_evidence", {}), _FORMAT_1_EVIDENCE_FORMS)
        migrated["early_exit_threshold"] = routing.get("sure_above", 1.0)
        migrated["own_rationale_threshold"] = routing.get("hard_below", 0.0)
    return migrated


def _migrate_calibrators(calibrators: dict[str, Any], keys_by_form: dict[str, str]) -> dict[str, Any]:
    """Format 1's `lean` favored the first option, which for an open answer was the model's own."""
    migrated = {}
    for form, calibrator in calibrators.items():
        key = keys_by_form.get(form, form)
        lean = calibrator.get("lean", 0.0)
        bias = -lean if key == "phrase" else -3.0 if key.startswith(("phrase/", "number")) else lean
        migrated[key] = {name: value for name, value in calibrator.items() if name != "lean"} | {"bias": bias}
    return migrated
