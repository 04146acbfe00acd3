"""The losses, the training loop and the `train` command."""

import json
import random

import pytest
import torch
from typer.testing import CliRunner

from counterlens.agents.planner.decoding import translate_batch
from counterlens.agents.planner.loading import load_planner
from counterlens.agents.planner.network import PlannerConfig, TranslationModel
from counterlens.agents.planner.operations import END, FIND, OPERATIONS, get_operation
from counterlens.agents.planner.storage import WEIGHTS
from counterlens.apps.cli.main import app
from counterlens.errors import SetupError
from counterlens.programs.parser import parse_program
from counterlens.training.config import LOSS_TERMS, TrainingConfig
from counterlens.training.dataset import DatasetItem, TrainingDataset, create_example
from counterlens.training.losses import compute_bias_robust_loss
from counterlens.training.run import CHECKPOINT_FILENAME, train_planner
from counterlens.training.trainer import Trainer
from counterlens.training.warm_start import extend_config

EXAMPLES = [
    create_example(question, parse_program(program))
    for question, program in {
        "How many owls?": "Find(owl) Count()",
        "Is the sled red?": "Find(sled) Verify(red)",
        "Sing me a song": "Find(scene) Describe()",
    }.items()
]
DATASET = TrainingDataset([], [DatasetItem(example) for example in EXAMPLES])


class SimulatedCrashError(Exception):
    pass


def create_config(**options):
    return TrainingConfig(batch_size=3, unsupervised_interval=2, checkpoint_interval=2, **options)


def create_small_trainer(sampler, **options):
    planner_config = sampler.build_planner_config(random.Random(0), 2).model_copy(update={"width": 32})
    return Trainer(sampler, planner_config, create_config(**options))


def run_training(output_directory, crash_step=None, overwrite=False, **options):
    """Return the indices of the steps that ran."""
    steps = []

    def on_progress(completed, total):
        if completed == crash_step:
            raise SimulatedCrashError
        steps.append(completed)

    train_planner(DATASET, output_directory, create_config(steps=5, **options), on_progress, overwrite=overwrite)
    return steps[:-1]


def test_bias_robust_loss_is_the_symmetric_cross_entropy():
    first, second = torch.randn(2, 4, 3, 5, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    mask = torch.arange(3) < torch.tensor([3, 1, 0, 2])[:, None]
    expected = sum(
        torch.nn.functional.cross_entropy(prediction[mask], target[mask].exp(), reduction="sum")
        for prediction, target in [(first, second), (second, first)]
    )
    torch.testing.assert_close(compute_bias_robust_loss(first, second, mask), expected)


@pytest.mark.parametrize("loss_term", LOSS_TERMS)
def test_each_loss_can_be_disabled_and_has_a_gradient(sampler, loss_term):
    other_terms = tuple(term for term in LOSS_TERMS if term != loss_term)
    assert set(create_small_trainer(sampler, steps=4, loss_terms=other_terms).compute_losses(2)) == set(other_terms)
    trainer = create_small_trainer(sampler, steps=4, loss_terms=(loss_term,))
    trainer.compute_losses(2)[loss_term].backward()
    assert trainer.objective.model.functions.head.weight.grad.norm() > 0


def test_supervised_loss_fits_functions_and_copied_parameters(sampler):
    objective = create_small_trainer(sampler).objective
    optimizer = torch.optim.Adam(objective.model.parameters(), 3e-3)
    pairs = [(example, example) for example in EXAMPLES]
    for _ in range(40):
        optimizer.zero_grad()
        objective.compute_pair_losses(pairs, ["supervised"])["supervised"].backward()
        optimizer.step()
    texts = [example.words for example in EXAMPLES]
    translations = translate_batch(objective.model, objective.model.shared(objective.encoder(texts)), texts)
    assert [translation[:2] for translation in translations] == [example[1:] for example in EXAMPLES]


def test_resumed_run_is_byte_identical_and_depends_on_the_seed(tmp_path):
    reference_directory = tmp_path / "reference"
    resumed_directory = tmp_path / "resumed"
    assert run_training(reference_directory) == [0, 1, 2, 3, 4]
    with pytest.raises(SimulatedCrashError):
        run_training(resumed_directory, crash_step=3)
    with pytest.raises(SetupError, match="other sources or options"):
        run_training(resumed_directory, seed=1)
    assert run_training(resumed_directory) == [2, 3, 4]
    assert (resumed_directory / WEIGHTS).read_bytes() == (reference_directory / WEIGHTS).read_bytes()
    assert not (resumed_directory / CHECKPOINT_FILENAME).exists()

    with pytest.raises(SetupError, match="already holds a planner"):
        run_training(resumed_directory, seed=1)
    run_training(resumed_directory, seed=1, overwrite=True)
    assert (resumed_directory / WEIGHTS).read_bytes() != (reference_directory / WEIGHTS).read_bytes()


def test_train_command_writes_a_loadable_planner(tmp_path):
    rows = [{"question": f"Any owls at gate {index}?", "functions": ["select", "exist"]} for index in range(20)]
    source = tmp_path / "questions.json"
    source.write_text(json.dumps([*rows, {"question": "Why?"}]))
    output_directory = str(tmp_path / "planner")
    options = ["--steps", "2", "--batch-size", "3", "--without", "bt", "--held-out", "0.5", "--json"]
    metrics = json.loads(CliRunner().invoke(app, ["train", str(source), "--out", output_directory, *options]).stdout)
    assert (metrics["questions"] + metrics["held_out"], metrics["skipped"]) == (20, 1)
    assert 0 <= metrics["functions_right"] <= 100
    assert "owls" in load_planner(output_directory, pytest.fail).model.config.words


def test_warm_start_keeps_the_predictions_of_a_planner_with_smaller_tables(sampler):
    new_config = sampler.build_planner_config(random.Random(0), 2)
    operations = (END, get_operation("Count", 0), get_operation("Query", 1), FIND)
    initial_config = PlannerConfig(phrases=(("attribute", "aroma"),), words=("owl",), operations=operations, width=32)
    initial_model = TranslationModel(initial_config)
    objective = Trainer(sampler, extend_config(initial_config, new_config), create_config(), initial_model).objective
    config = objective.model.config
    assert (config.operations, config.width) == (OPERATIONS, 32)

    def compute_outputs(model):
        source = model.shared(objective.encoder([("how", "many", "owls")]))
        ids = model.operation_table.ids
        function_logprobs = model.functions(source, torch.tensor([[ids[FIND]]]))[
            ..., [ids[operation] for operation in operations]
        ]
        parameter_logprobs = model.arguments(source, [(FIND, operations[2])])[1]
        columns = [model.config.phrases.index(("attribute", "aroma")), len(model.config.phrases)]
        return function_logprobs.log_softmax(-1), parameter_logprobs[columns].log_softmax(-1)

    torch.testing.assert_close(compute_outputs(objective.model), compute_outputs(initial_model))


def test_train_command_starts_from_the_default_planner(tmp_path):
    source = tmp_path / "questions.json"
    source.write_text(json.dumps([{"question": "Any owls?", "functions": ["select", "exist"]}]))
    options = ["--init", "default", "--steps", "1", "--batch-size", "2", "--learning-rate", "1e-5"]
    assert CliRunner().invoke(app, ["train", str(source), "--out", str(tmp_path / "planner"), *options]).exit_code == 0
    plan = load_planner(str(tmp_path / "planner"), pytest.fail).plan("How many green frogs are there?")
    assert plan.program == parse_program("Find(frog) Filter(green) Count()")


def test_config_requires_at_least_one_loss():
    with pytest.raises(ValueError, match="every loss is disabled"):
        TrainingConfig(loss_terms=())
