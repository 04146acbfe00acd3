"""The options of a training run. This module does not import torch, so that the CLI can show the defaults quickly."""

from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator

LossTerm = Literal["supervised", "br", "ae", "bt"]
LOSS_TERMS: tuple[LossTerm, ...] = get_args(LossTerm)


class TrainingConfig(BaseModel):
    """The options of one training run.

    Attributes:
        steps: The number of optimizer steps.
        batch_size: Pairs of an original and a counterfactual per step.
        checkpoint_interval: Steps between checkpoints.
        unsupervised_interval: Steps between evaluations of the `ae` and `bt` losses, which cost five forward passes.
        learning_rate: The peak of the schedule.
        initial_planner: The directory of a planner to start from, or None for random weights.
        seed: Fixes the initial weights and the batches.
        loss_terms: The enabled losses.
        held_out: The fraction of the dataset that is kept for validation.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: int = Field(default=8000, gt=0)
    batch_size: int = Field(default=32, gt=0)
    checkpoint_interval: int = Field(default=100, gt=0)
    unsupervised_interval: int = Field(default=8, gt=0)
    learning_rate: float = Field(default=1.5e-3, gt=0, le=1)
    initial_planner: Path | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    loss_terms: tuple[LossTerm, ...] = LOSS_TERMS
    held_out: float = Field(default=0.03, ge=0, lt=1)

    @field_validator("loss_terms")
    @classmethod
    def _validate_loss_terms(cls, loss_terms: tuple[LossTerm, ...]) -> tuple[LossTerm, ...]:
        if not loss_terms:
            raise ValueError("every loss is disabled; enable at least one")
        return loss_terms
