"""The planner's training data: questions with programs, read from pair stores and GQA-format files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from counterlens.agents.planner.operations import (
    Operations,
    assemble_program,
    disassemble_program,
    get_operation,
    get_slots,
    is_well_formed,
)
from counterlens.agents.planner.tokenization import MAX_WORDS, Words, split_words
from counterlens.datasets.gqa import get_function_arities, parse_gqa_program
from counterlens.datasets.tables import Record, read_table
from counterlens.errors import InputError, ProgramError
from counterlens.programs.ontology import is_known_word
from counterlens.programs.schema import Program, program_from_json
from counterlens.retrieval.store import DATABASE, PairStore

_LABEL_FIELDS = {"semantic", "program", "operations", "functions"}


class TrainingExample(NamedTuple):
    """A question's `words`, with the `operations` and `parameters` of its program."""

    words: Words
    operations: Operations
    parameters: tuple[str, ...] | None  # None if the source is labeled with function names only


class DatasetItem(NamedTuple):
    """An `original` example, with its `counterfactual` if the source has one."""

    original: TrainingExample
    counterfactual: TrainingExample | None = None


@dataclass
class TrainingDataset:
    """The `items` that were read from `sources`. `errors` has the location and cause of each skipped row."""

    sources: Sequence[Path]
    items: list[DatasetItem] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def create_example(question: str, program: Program) -> TrainingExample:
    """Return the example for `question`. Raise `InputError` if the planner cannot represent it or `program`."""
    operations, parameters = disassemble_program(program)
    if assemble_program(operations, parameters) != program:
        raise ProgramError("its steps are not in postfix order")
    normalized_parameters = tuple(" ".join(parameter.lower().split()) for parameter in parameters)
    return TrainingExample(_tokenize_question(question), operations, normalized_parameters)


def load_dataset(sources: Sequence[Path]) -> TrainingDataset:
    """Read and deduplicate `sources`. Each is a pair store, a question file, or a directory of question files."""
    dataset = TrainingDataset(sources)
    for source in sources:
        previous_item_count = len(dataset.items)
        previous_error_count = len(dataset.errors)
        if (source / DATABASE).exists():
            _read_store(source, dataset)
        else:
            for path in _find_question_files(source):
                _read_question_file(path, dataset)
        if len(dataset.items) == previous_item_count:
            new_errors = dataset.errors[previous_error_count:]
            cause = new_errors[0] if new_errors else f"{source}: no training questions"
            raise InputError(f"{cause}; give a pair store, or GQA questions with their programs")
    dataset.items = list(dict.fromkeys(dataset.items))
    return dataset


def _read_store(directory: Path, dataset: TrainingDataset) -> None:
    for pair in PairStore(directory):
        if pair.split != "train":
            continue
        try:
            examples = [create_example(side.question, side.program) for side in pair.sides.values()]
        except InputError as error:
            dataset.errors.append(f"{directory}, pair {pair.id}: {error}")
        else:
            dataset.items.append(DatasetItem(*examples))


def _find_question_files(source: Path) -> Iterator[Path]:
    if not source.is_dir():
        yield source
        return
    for path in sorted(source.glob("*.json*")):  # the directory may also hold scene graphs
        if any("question" in record.fields for record in read_table(path, ["question"])):
            yield path


def _read_question_file(path: Path, dataset: TrainingDataset) -> None:
    for record in read_table(path, ["question"]):
        try:
            dataset.items.append(DatasetItem(_parse_record(record)))
        except InputError as error:
            dataset.errors.append(f"{path}, row {record.line_number}: {error}")


def _parse_record(record: Record) -> TrainingExample:
    question = record.get_text("question")
    if record.error:
        raise InputError(record.error)
    if not question:
        raise InputError("no question")
    fields = record.fields
    if not _LABEL_FIELDS & set(fields):
        raise InputError("no program")
    if "semantic" in fields:
        return _relabel_location_question(create_example(question, parse_gqa_program({**fields, "question": question})))
    if "program" in fields:
        return create_example(question, program_from_json(fields["program"]))
    return _relabel_location_question(TrainingExample(_tokenize_question(question), _parse_operations(fields), None))


def _relabel_location_question(example: TrainingExample) -> TrainingExample:
    """Label "Where is the cup?" as Query(location). GQA's program has a relation that the question lacks."""
    words, operations, parameters = example
    has_relation = words[-1] in ("on", "in", "at") or (words[-1].endswith("ing") and not is_known_word(words[-1]))
    if "where" not in words or has_relation or [function for function, _ in operations[-2:]] != ["Relate", "Query"]:
        return example
    replaced_count = len(get_slots(operations[-2:]))
    return TrainingExample(
        words, (*operations[:-2], operations[-1]), parameters and (*parameters[:-replaced_count], "location")
    )


def _parse_operations(fields: Mapping[str, Any]) -> Operations:
    names = fields.get("operations", fields.get("functions"))
    if not (names and isinstance(names, list) and all(isinstance(name, str) and name.strip() for name in names)):
        raise ProgramError("the functions are not a list of names")
    operations = tuple(get_operation(function, arity) for function, arity in get_function_arities(names))
    if not is_well_formed(operations):
        raise ProgramError("the functions do not form a program")
    return operations


def _tokenize_question(question: str) -> Words:
    words = split_words(question)
    if not 0 < len(words) <= MAX_WORDS:
        raise InputError(f"the question has {len(words)} words, not 1 to {MAX_WORDS}")
    return words
