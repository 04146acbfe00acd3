"""Training examples, both read from files and stores, and generated."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.agents.planner.operations import OPERATIONS, assemble_program, disassemble_program, get_slots
from counterlens.agents.planner.tokenization import MAX_WORDS, find_copy_indices
from counterlens.errors import InputError
from counterlens.programs.pairs import Example, Pair
from counterlens.programs.parser import parse_program
from counterlens.programs.schema import program_to_json
from counterlens.retrieval.store import PairStore
from counterlens.training.augmentation import add_typing_noise, create_counterfactual
from counterlens.training.dataset import DatasetItem, TrainingExample, create_example, load_dataset
from counterlens.training.run import split_dataset
from counterlens.training.scene_examples import sample_scene_example
from counterlens.training.vocabulary import Vocabulary


def parse_example(question, program):
    return create_example(question, parse_program(program))


def create_gqa_step(operation, argument, *dependencies):
    return {"operation": operation, "argument": argument, "dependencies": dependencies}


def load_rows(tmp_path, rows):
    (tmp_path / "questions.json").write_text(json.dumps(rows))
    return load_dataset([tmp_path / "questions.json"])


def test_gqa_choose_options_follow_the_question_order(tmp_path):
    question = "Is the kettle to the right or to the left of the sled that is not red?"
    semantic = [
        create_gqa_step("select", "sled (12)"),
        create_gqa_step("filter color", "not(red)", 0),
        create_gqa_step("choose rel", "kettle,to the left of|to the right of,s (3)", 1),
    ]
    program = "Find(sled) Filter(not red) Choose(kettle, to the right of, to the left of, subject)"
    dataset = load_rows(tmp_path, {"7": {"question": question, "semantic": semantic}})
    assert dataset.items == [DatasetItem(parse_example(question, program))]


@pytest.mark.parametrize(
    ("names", "program"),
    [
        (["select", "verify rel"], "Find(a) Verify(b, c, object)"),
        (["select", "choose color"], "Find(a) Choose(b, c)"),
        (["select", "choose rel"], "Find(a) Choose(b, c, d, subject)"),
        (["select", "select", "choose older"], "Find(a) Find(b) Choose(older)"),
        (["select", "verify size", "verify", "and"], "Find(a) Verify(b) Verify(c) And()"),
    ],
)
def test_function_name_labels_load_without_parameters(tmp_path, names, program):
    dataset = load_rows(tmp_path, [{"question": "Which?", "functions": names}])
    assert dataset.items == [
        DatasetItem(TrainingExample(("which",), disassemble_program(parse_program(program))[0], None))
    ]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Where is the man?", "Find(man) Query(location)"),
        ("Where is the man hanging?", "Find(man) Relate(place, hanging on, object) Query(name)"),
    ],
)
def test_gqa_where_question_without_a_relation_is_a_location_query(tmp_path, question, expected):
    semantic = [
        create_gqa_step("select", "man (1)"),
        create_gqa_step("relate", "place,hanging on,o (2)", 0),
        create_gqa_step("query", "name", 1),
    ]
    dataset = load_rows(tmp_path, [{"question": question, "semantic": semantic}])
    assert dataset.items == [DatasetItem(parse_example(question, expected))]


def test_invalid_rows_are_skipped_and_reported(tmp_path):
    valid_row = {"question": "Any owls?", "program": program_to_json(parse_program("Find(owl) Exist()"))}
    labels = [
        {},
        {"semantic": 3},
        {"semantic": [create_gqa_step("", None)]},
        {"functions": ["fly"]},
        {"functions": "select"},
    ]
    dataset = load_rows(
        tmp_path,
        [valid_row, valid_row, *({"question": "Why?", **label} for label in labels), valid_row | {"question": "?"}],
    )
    assert dataset.items == [DatasetItem(parse_example("Any owls?", "Find(owl) Exist()"))]
    assert [error.split(", row ")[1][0] for error in dataset.errors] == list("345678")


def test_source_without_programs_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no training questions"):
        load_dataset([tmp_path])
    with pytest.raises(InputError, match="row 1: no program"):
        load_rows(tmp_path, [{"question": "Any owls?"}])


def test_only_the_training_split_of_a_store_is_loaded(tmp_path):
    def create_side(noun):
        return Example(
            image=noun.encode().hex().zfill(64),
            question=f"Any {noun}?",
            program=parse_program(f"Find({noun}) Exist()"),
            answer="no",
        )

    pairs = [
        Pair(original=create_side("owl"), counterfactual=create_side("elk")),
        Pair(original=create_side("yak"), split="test"),
    ]
    PairStore(tmp_path, create=True).add(pairs)
    expected = DatasetItem(
        parse_example("Any owl?", "Find(owl) Exist()"), parse_example("Any elk?", "Find(elk) Exist()")
    )
    assert load_dataset([tmp_path]).items == [expected]


def test_gqa_val_loads_without_errors_and_splits_by_question(data_directory):
    dataset = load_dataset([data_directory / "gqa-val"])
    training_items, held_out = split_dataset(dataset.items, 0.1)
    assert not dataset.errors
    assert 0.08 < len(held_out) / len(dataset.items) < 0.12
    assert not {item.original.words for item in training_items} & {example.words for example in held_out}


def test_vocabulary_includes_the_source_ontology(tmp_path):
    (tmp_path / "ontology").mkdir()
    path = tmp_path / "ontology" / "gqa_all_class.json"
    path.write_text('{"animal": ["numbat"]}')
    assert "dog" in Vocabulary([tmp_path], []).sibling_nouns["numbat"]
    path.write_text("[1]")
    with pytest.raises(InputError, match="not a part of GQA's ontology"):
        Vocabulary([tmp_path], [])


def test_generated_pairs_are_well_formed_and_cover_every_function(sampler):
    rng = random.Random(0)
    pairs = [sampler.sample_pair(rng) for _ in range(6000)]
    for original, augmented in pairs:
        assert original.operations == augmented.operations
        for words, operations, parameters in (original, augmented):
            assert 0 < len(words) <= MAX_WORDS
            assert len(parameters) == len(get_slots(operations))
            assert not set("{}()|") & set("".join(parameters))
            assemble_program(operations, parameters)
    assert {operation for original, _ in pairs for operation in original.operations} == set(OPERATIONS[1:])


def test_scene_examples_cover_functions_missing_from_gqa_val(sampler):
    rng = random.Random(0)
    last_functions = {sample_scene_example(sampler.vocabulary, rng).operations[-1].function for _ in range(300)}
    assert last_functions >= {"And", "Same", "Different", "Common", "Count", "Compare"}


@given(st.integers())
def test_counterfactual_keeps_words_and_parameters_consistent(sampler, seed):
    original = parse_example(
        "Are there any dogs watching the couch that is not red?",
        "Find(couch) Filter(not red) Relate(dog, watching, subject) Exist()",
    )
    augmented = create_counterfactual(original, sampler.vocabulary, random.Random(seed))
    assert augmented.parameters[3:] == ("watching", "subject")
    assert all(list(find_copy_indices(parameter, augmented.words)) for parameter in augmented.parameters[:4])


def test_counterfactuals_differ_without_parameter_labels(sampler):
    original = parse_example("Does the dog watch the red couch?", "Find(a) Verify(b, c, object)")._replace(
        parameters=None
    )
    counterfactuals = [create_counterfactual(original, sampler.vocabulary, random.Random(seed)) for seed in range(20)]
    assert len(set(counterfactuals)) == 20
    assert all("watch" in augmented.words and augmented.parameters is None for augmented in counterfactuals)


def test_typing_noise_changes_the_words_and_keeps_the_program(sampler):
    original = parse_example("Is the lantern red, or purple?", "Find(lantern) Choose(red, purple)")
    noisy_examples = [add_typing_noise(original, sampler.grammar, random.Random(seed)) for seed in range(50)]
    assert len({augmented.words for augmented in noisy_examples}) > 15
    assert {augmented[1:] for augmented in noisy_examples} == {original[1:]}
