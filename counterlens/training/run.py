"""One training run, from a dataset to a planner directory."""

import hashlib
import logging
import random
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from counterlens.agents.planner.encoder import get_word_encoder
from counterlens.agents.planner.operations import disassemble_program
from counterlens.agents.planner.storage import WEIGHTS, load_model, read_tensors, save_model, write_tensors
from counterlens.agents.trained_planner import TrainedPlanner
from counterlens.errors import SetupError
from counterlens.runtime.compute_thread import run_on_compute_thread
from counterlens.runtime.jobs import ProgressCallback, acquire_writer_lock
from counterlens.training.config import TrainingConfig
from counterlens.training.dataset import DatasetItem, TrainingDataset, TrainingExample
from counterlens.training.sampler import BatchSampler
from counterlens.training.trainer import Trainer
from counterlens.training.vocabulary import RESERVED_WORDS, Vocabulary
from counterlens.training.warm_start import extend_config

logger = logging.getLogger(__name__)

CHECKPOINT_FILENAME = "checkpoint.safetensors"
_MIN_RARE_TOKEN_ID = 3000  # WordPiece lists frequent words first, and few of those are nouns
_NON_NOUN_SUFFIXES = ("ing", "ed", "ly", "er", "s")


def train_planner(
    dataset: TrainingDataset,
    output_directory: Path,
    config: TrainingConfig,
    on_progress: ProgressCallback,
    *,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train a planner, and return its metrics on the held-out questions.

    Args:
        dataset: The labeled questions, which are mixed with generated ones.
        output_directory: Receives the planner. Training resumes from a checkpoint there.
        config: The options of the run.
        on_progress: Called with the number of completed steps and the total.
        overwrite: Replace a finished planner, or the checkpoint of a different run.
    """
    if output_directory.is_file():
        raise SetupError(f"{output_directory}: is a file; choose a directory for --out")
    output_directory.mkdir(parents=True, exist_ok=True)
    with acquire_writer_lock(output_directory / WEIGHTS):
        is_finished = (output_directory / WEIGHTS).exists() and not (output_directory / CHECKPOINT_FILENAME).exists()
        if is_finished and not overwrite:
            raise SetupError(
                f"{output_directory}: already holds a planner; choose another directory, or use --overwrite"
            )
        start_time = time.process_time()
        training_items, validation_examples = split_dataset(dataset.items, config.held_out)
        sampler = BatchSampler(training_items, build_vocabulary(dataset.sources))
        _run_training_loop(sampler, output_directory, config, on_progress, overwrite)
    return {
        "questions": len(training_items),
        "skipped": len(dataset.errors),
        "held_out": len(validation_examples),
        **_evaluate_planner(output_directory, validation_examples),
        "cpu_seconds": round(time.process_time() - start_time),
    }


def split_dataset(items: Sequence[DatasetItem], held_out: float) -> tuple[list[DatasetItem], list[TrainingExample]]:
    """Split `items` into training items and the fraction `held_out` of validation examples.

    The split is by the hash of the question, so that a question that occurs in two sources is on one side only.
    """
    training_items = []
    validation_examples = []
    for item in items:
        if int(_compute_digest(item.original.words)[:8], 16) < held_out * 16**8:
            validation_examples.append(item.original)
        else:
            training_items.append(item)
    return training_items, validation_examples


def build_vocabulary(sources: Sequence[Path]) -> Vocabulary:
    """Return the vocabulary of `sources`, with rare words from the encoder's tokenizer."""
    token_ids = get_word_encoder().vocabulary
    rare_words = [
        word
        for word, token_id in token_ids.items()
        if token_id > _MIN_RARE_TOKEN_ID
        and word.isalpha()
        and len(word) > 3
        and word not in RESERVED_WORDS
        and not word.endswith(_NON_NOUN_SUFFIXES)
    ]
    return Vocabulary(sources, sorted(rare_words))


def _run_training_loop(
    sampler: BatchSampler,
    output_directory: Path,
    config: TrainingConfig,
    on_progress: ProgressCallback,
    overwrite: bool,
) -> None:
    initial_model = (
        run_on_compute_thread(partial(load_model, config.initial_planner)) if config.initial_planner else None
    )
    checkpoint_path = output_directory / CHECKPOINT_FILENAME
    planner_config = sampler.build_planner_config(random.Random(config.seed), config.steps)
    if initial_model:
        planner_config = extend_config(initial_model.config, planner_config)
    trainer = run_on_compute_thread(partial(Trainer, sampler, planner_config, config, initial_model))
    run_id = _compute_digest((config.model_dump(exclude={"checkpoint_interval"}), planner_config, sampler.items))
    first_step = _restore_checkpoint(trainer, checkpoint_path, run_id, overwrite)
    for step in range(first_step, config.steps):
        on_progress(step, config.steps)
        run_on_compute_thread(partial(trainer.run_step, step))
        if (step + 1) % config.checkpoint_interval == 0:
            write_tensors(checkpoint_path, trainer.state_dict(), {"run": run_id, "step": step + 1})
    save_model(trainer.objective.model, output_directory)
    checkpoint_path.unlink(missing_ok=True)
    on_progress(config.steps, config.steps)


def _restore_checkpoint(trainer: Trainer, checkpoint_path: Path, run_id: str, overwrite: bool) -> int:
    """Load the checkpoint of the run `run_id` into `trainer`, and return the index of the next step."""
    if not checkpoint_path.exists():
        return 0
    try:
        state, header = read_tensors(checkpoint_path)
        if header.get("run") != run_id:
            raise SetupError(
                f"{checkpoint_path}: from a run with other sources or options; repeat those, or use --overwrite"
            )
    except SetupError:
        if overwrite:
            return 0
        raise
    run_on_compute_thread(partial(trainer.load_state_dict, state))
    logger.info("Resuming from %s at step %d", checkpoint_path, header["step"])
    return header["step"]


def _evaluate_planner(directory: Path, examples: Sequence[TrainingExample]) -> dict[str, float]:
    plans = TrainedPlanner.load(directory).plan_all([" ".join(example.words) for example in examples])
    matches: dict[str, list[bool]] = {"functions_right": [], "programs_right": []}
    for plan, example in zip(plans, examples, strict=True):
        operations, parameters = disassemble_program(plan.program)
        matches["functions_right"].append(operations == example.operations)
        if example.parameters is not None:
            matches["programs_right"].append(operations == example.operations and parameters == example.parameters)
    return {name: round(100 * sum(flags) / len(flags), 1) for name, flags in matches.items() if flags}


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
