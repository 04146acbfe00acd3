"""Every choice that shapes an answer. The command line's options are made from these fields."""

import re
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from counterlens.graph.methods import METHODS

# The settings that one question may change, in its "options".
PER_CALL = (
    "rationale_weight",
    "answer_tokens",
    "brief",
    "early_exit",
    "image_edge",
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "seed",
    "stop",
)


class Settings(BaseModel):
    """The settings of a graph. Each field's docstring is also the help of its command-line option."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    model: Any = None
    """The model that answers: a Hugging Face name, a folder or provider:name. By default chosen from the hardware."""
    method: str = "auto"
    """auto, full, red, direct, cot, ccot, coct, vcd, or one of the papers' other baselines and ablations."""
    rationale_weight: float | None = Field(default=None, ge=0, le=1000)
    """RED's λ. By default it follows the evidence's reliability, or is the profile's for the rationale's writer."""
    rationale_kind: Literal["prose", "scene-graph", "sub-questions"] | None = None
    """By default auto states its trace in sentences, ccot writes a scene graph, and the others write prose."""
    rationale_model: Any = None
    """A remote model to write the rationale, as provider:name. It is sent the images and the question."""
    rationale_tokens: int | None = Field(default=None, ge=1)
    """The local writer's limit. By default 64 for prose and 160 for a scene graph."""
    answer_tokens: int = Field(default=256, ge=1)
    """The answer's limit."""
    brief: bool = False
    """Answer with a single word or phrase."""
    abstain_below: float = Field(default=0.0, ge=0, le=1)
    """Answer "I am not sure." when the confidence is below this."""
    early_exit: bool = True
    """Let a confident glance end the run. Without it, auto always runs the program and returns its evidence."""
    shots: int | None = Field(default=None, ge=0, le=32)
    """Example pairs in the prompt. By default the profile's, else 2."""
    store: Path | None = None
    """The pair store that examples come from. By default the starter store."""
    planner: str | None = None
    """A folder from `counterlens train`, or "nearest" to adapt the store's programs. By default the shipped one."""
    profile: Path | None = None
    """A file of tuned choices. By default the one shipped for the model, if any."""
    prompts: Path | None = None
    """A TOML file of prompts that replace the built-in ones."""
    image_edge: int | None = Field(default=None, ge=32, le=4096)
    """The longest edge given to the processor. By default it follows the image's size, and under auto the question."""
    precision: Literal["fast", "exact"] = "fast"
    """exact is the plain fp32 model."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N, mps, or cuda:all to share a large model between the GPUs."""
    backend: Literal["auto", "general"] = "auto"
    """general runs a local model on its own forward pass and cache, even if the fast engine supports it."""
    compiled: bool = False
    """On a GPU, compile the decoding step and replay it as a CUDA graph. The first answer waits for the compiler."""
    temperature: float = Field(default=0.0, ge=0)
    """0 decodes the answer greedily; above that it is sampled."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from a token's score for each time that the answer already has it."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from the score of each token that the answer already has."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """Makes sampling repeatable."""
    stop: tuple[str, ...] = ()
    """The answer ends before any of these texts."""
    remote_url: str | None = None
    """Where the named remote model is served, if not by its provider. Its key is COUNTERLENS_REMOTE_KEY."""
    remote_timeout: float = Field(default=60.0, gt=0, le=86_400)
    """Seconds to wait for each attempt of a remote model."""
    remote_retries: int = Field(default=2, ge=0, le=10)
    """Further attempts after a rate limit, a server error, a time-out or a lost connection."""
    remote_fallback: bool = False
    """If the remote writer fails, let the local model write the rationale. The result says so."""
    review: bool = False
    """Interrupt the graph so that a person can edit the rationale. Needs a checkpointer."""

    @field_validator("method")
    @classmethod
    def _validate_method(cls, method: str) -> str:
        if method not in METHODS:
            raise ValueError(f"{method!r} is not one of {', '.join(METHODS)}")
        return method

    @field_validator("model", "rationale_model")
    @classmethod
    def _validate_model(cls, model: Any) -> Any:
        if not (model is None or isinstance(model, str | Path) or hasattr(model, "invoke")):
            raise ValueError("give a name or a LangChain chat model")
        return str(model) if isinstance(model, Path) else model

    @field_validator("remote_url")
    @classmethod
    def _validate_remote_url(cls, url: str | None) -> str | None:
        if url is not None and (urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname):
            raise ValueError("give an address such as http://localhost:8000/v1")
        if url and (urlsplit(url).username or urlsplit(url).password or urlsplit(url).query):
            raise ValueError("leave credentials and queries out of it; put the key in COUNTERLENS_REMOTE_KEY")
        return url

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        method = METHODS[self.method]
        if self.answers_remotely and not method.allows_remote_model:
            raise ValueError(f"{self.method} needs a local model; pass the remote one as rationale_model")
        if self.remote_url and not (isinstance(self.rationale_model, str) or _has_provider_prefix(self.model)):
            raise ValueError("remote_url needs the name of the model there, such as rationale_model openai:NAME")
        if self.review and not method.uses_rationale:
            raise ValueError(f"{self.method} has no rationale to review")
        return self

    @property
    def answers_remotely(self) -> bool:
        """Whether `model` is a LangChain chat model or names one."""
        return not isinstance(self.model, str | None) or _has_provider_prefix(self.model)


def _has_provider_prefix(model: Any) -> bool:
    return isinstance(model, str) and bool(re.match(r"[a-z_]{2,}:\w", model))  # one letter is a Windows drive
