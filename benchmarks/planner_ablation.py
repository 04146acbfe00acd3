"""Trains the planner with and without each loss, and prints a table. Finished runs in DIRECTORY are reused.

    python -m benchmarks.planner_ablation DATA DIRECTORY [--steps N] [--seed N]

A pair is a test-dev question and its counterfactual, whose nouns and values are replaced.
"""

import argparse
import random
from pathlib import Path
from statistics import mean

from benchmarks.planner import load_gqa_references, load_typed_references
from counterlens.agents.planner.operations import disassemble_program
from counterlens.agents.planner.storage import WEIGHTS
from counterlens.agents.planner.tokenization import split_words
from counterlens.agents.trained_planner import TrainedPlanner
from counterlens.evaluation.planning import score_programs
from counterlens.programs.schema import get_function_names
from counterlens.training.augmentation import create_counterfactual
from counterlens.training.config import LOSS_TERMS, TrainingConfig
from counterlens.training.dataset import TrainingExample, load_dataset
from counterlens.training.run import build_vocabulary, train_planner

ABLATIONS = [(), ("br", "ae", "bt"), ("br",), ("ae",), ("bt",), ("supervised",)]  # the disabled losses of each run


def create_question_pairs(references, vocabulary):
    rng = random.Random(0)
    pairs = []
    for reference in references:
        if reference.program:
            original = TrainingExample(split_words(reference.question), *disassemble_program(reference.program))
            counterfactual = create_counterfactual(original, vocabulary, rng)
            if original.words != counterfactual.words:
                pairs.append((" ".join(original.words), " ".join(counterfactual.words)))
    return pairs


def compute_metrics(planner, gqa_references, typed_references, pairs):
    def predict_programs(questions):
        return [plan.program for plan in planner.plan_all(list(questions))]

    gqa_scores, typed_scores = (
        score_programs(predict_programs(reference.question for reference in references), references)
        for references in (gqa_references, typed_references)
    )
    sides = [map(get_function_names, predict_programs(questions)) for questions in zip(*pairs, strict=True)]
    agreement = round(100 * mean(first == second for first, second in zip(*sides, strict=True)), 1)
    return gqa_scores["functions"], gqa_scores["exact"], typed_scores["functions"], agreement


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dataset = load_dataset([options.data / "gqa-val"])
    gqa_references = load_gqa_references(options.data)
    typed_references = load_typed_references()
    pairs = create_question_pairs(gqa_references, build_vocabulary(dataset.sources))
    print(f"| Losses | Functions | Exact program | Typed, functions | Same functions, of {len(pairs)} pairs |")
    for disabled_terms in ABLATIONS:
        loss_terms = tuple(term for term in LOSS_TERMS if term not in disabled_terms)
        run_directory = options.directory / f"{'-'.join(loss_terms)}-{options.steps}-{options.seed}"
        if not (run_directory / WEIGHTS).exists():
            config = TrainingConfig(steps=options.steps, seed=options.seed, loss_terms=loss_terms)
            train_planner(dataset, run_directory, config, lambda completed, total: None)
        metrics = compute_metrics(TrainedPlanner.load(run_directory), gqa_references, typed_references, pairs)
        print("|", " | ".join([" + ".join(loss_terms), *map(str, metrics)]), "|", flush=True)


if __name__ == "__main__":
    main()
