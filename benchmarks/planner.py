"""A planner's accuracy on GQA's test-dev split and on informally typed questions.

    python -m benchmarks.planner DATA [--planner DIRECTORY]

DATA holds gqa-val and gqa-testdev.
"""

import argparse
from contextlib import suppress
from pathlib import Path

from counterlens.agents.planner.question_plan import plan_questions
from counterlens.agents.planner.storage import DEFAULT_PLANNER_DIRECTORY
from counterlens.agents.planner.tokenization import split_words
from counterlens.agents.trained_planner import TrainedPlanner
from counterlens.datasets.gqa import get_function_name, parse_gqa_program
from counterlens.datasets.tables import read_json, read_table
from counterlens.errors import ProgramError
from counterlens.evaluation.planning import ReferenceProgram, are_equivalent, score_programs
from counterlens.programs.parser import parse_program
from counterlens.programs.schema import OPEN_ENDED, get_function_names
from counterlens.training.dataset import load_dataset

TYPED_QUESTIONS_PATH = Path(__file__).with_name("planner_typed.tsv")
EVERYDAY_QUESTIONS_PATH = Path(__file__).with_name("planner_everyday.tsv")


def load_gqa_references(data_directory):
    references = []
    for row in read_json(data_directory / "gqa-testdev" / "testdev_balanced_questions.json").values():
        program = None
        with suppress(ProgramError):
            program = parse_gqa_program(row)
        functions = tuple(get_function_name(step["operation"]) for step in row["semantic"])
        references.append(ReferenceProgram(row["question"], functions, program))
    return references


def load_typed_references(path=TYPED_QUESTIONS_PATH):
    references = []
    for row in read_table(path, ["question", "program"]):
        program = parse_program(row.get_text("program"))
        references.append(ReferenceProgram(row.get_text("question"), get_function_names(program), program))
    return references


def print_scores(name, rows):
    """Print the metrics of `rows`, which are pairs of a plan and its reference."""
    programs = [plan.program for plan, _ in rows]
    metrics = score_programs(programs, [reference for _, reference in rows])
    last_function_matches = sum(plan.program[-1].function == reference.functions[-1] for plan, reference in rows)
    metrics["last function"] = round(100 * last_function_matches / max(len(rows), 1), 1)
    metrics["open-ended"] = programs.count(OPEN_ENDED)
    print(f"{name:<30}", ", ".join(f"{key} {value}" for key, value in metrics.items()))


def print_skip_rates(rows, question_plans):
    """Print how often `plan_question` skips the correct and the incorrect plans of `rows`."""
    skip_flags = {"correct": [], "incorrect": []}
    for (plan, reference), question_plan in zip(rows, question_plans, strict=True):
        is_correct = reference.program is not None and are_equivalent(plan.program, reference.program)
        skip_flags["correct" if is_correct else "incorrect"].append(bool(question_plan.skip_reason))
    for name, flags in skip_flags.items():
        print(f"  {name} plans skipped: {sum(flags)} of {len(flags)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--planner", type=Path, default=DEFAULT_PLANNER_DIRECTORY)
    options = parser.parse_args()
    planner = TrainedPlanner.load(options.planner)
    training_questions = {item.original.words for item in load_dataset([options.data / "gqa-val"]).items}
    reference_sets = {
        "test-dev": load_gqa_references(options.data),
        "typed": load_typed_references(),
        "everyday": load_typed_references(EVERYDAY_QUESTIONS_PATH),
    }
    for name, references in reference_sets.items():
        questions = [reference.question for reference in references]
        rows = list(zip(planner.plan_all(questions), references, strict=True))
        print_scores(name, rows)
        print_scores(
            "  not in gqa-val", [row for row in rows if split_words(row[1].question) not in training_questions]
        )
        print_scores("  confidence 0.9 or more", [row for row in rows if row[0].confidence >= 0.9])
        print_scores("  confidence below 0.9", [row for row in rows if row[0].confidence < 0.9])
        if open_ended_rows := [row for row in rows if row[1].program == OPEN_ENDED]:
            print_scores("  open-ended", open_ended_rows)
        print_skip_rates(rows, plan_questions(planner, questions))


if __name__ == "__main__":
    main()
