"""The components of the translation model, with random weights."""

import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from counterlens.agents.planner.decoding import translate_batch
from counterlens.agents.planner.encoder import get_word_encoder
from counterlens.agents.planner.network import PlannerConfig, TranslationModel
from counterlens.agents.planner.operations import (
    END,
    FIND,
    MAX_OPERATIONS,
    OPERATIONS,
    OperationTable,
    apply_operation,
    assemble_program,
    disassemble_program,
    get_operation,
)
from counterlens.agents.planner.storage import WEIGHTS, load_model, read_tensors, save_model, write_tensors
from counterlens.agents.planner.tokenization import (
    MAX_SPAN_LENGTH,
    SpellingCorrector,
    decode_copy_index,
    find_copy_indices,
    split_words,
    to_participle,
)
from counterlens.errors import ProgramError, SetupError
from counterlens.programs.schema import (
    CLOSED_ARGUMENTS,
    OPEN_ENDED,
    append_conjunction,
    append_step,
    join_branches,
    start_program,
    validate_program,
)

PHRASES = tuple((slot, value) for slot, values in CLOSED_ARGUMENTS.items() for value in values)
OPERATION_TABLE = OperationTable(OPERATIONS)
TEXTS = [split_words(text) for text in ("s", "Is it red?", "what is the man next to the old van carrying", "这是什么")]


def create_random_model(seed):
    torch.manual_seed(seed)
    return TranslationModel(
        PlannerConfig(phrases=PHRASES, words=("dog",), width=32, shared_layers=1, decoder_layers=1)
    ).eval()


@pytest.mark.parametrize(
    "program",
    [
        OPEN_ENDED,
        append_step(append_step(start_program("frog"), "Filter", "green"), "Count"),
        append_conjunction(start_program("cup"), "red", "full"),
        append_step(start_program("cup"), "Same", "color"),
        join_branches(start_program("cup"), start_program("hat"), "Same", "color"),
        join_branches(
            append_step(start_program("cup"), "Count"), append_step(start_program("hat"), "Count"), "Subtract"
        ),
    ],
)
def test_assemble_program_inverts_disassemble_program(program):
    assert assemble_program(*disassemble_program(program)) == program


@pytest.mark.parametrize("functions", ["Count", "Find", "Find Find Count", "Find Count Find Exist Or"])
def test_assemble_program_rejects_malformed_operations(functions):
    operations = tuple(get_operation(function, int(function == "Find")) for function in functions.split())
    with pytest.raises(ProgramError, match="not in postfix order"):
        assemble_program(operations, ["cup", "hat"])


@given(st.integers())
def test_operation_mask_only_allows_valid_programs(seed):
    rng = random.Random(seed)
    stack = ()
    operations = []
    while True:
        mask = OPERATION_TABLE.get_mask(stack, MAX_OPERATIONS - len(operations), FIND in operations)
        choices = [operation for operation, is_allowed in zip(OPERATIONS, mask, strict=True) if is_allowed]
        operation = rng.choice(choices[1:] or choices)
        if operation is END:
            break
        operations.append(operation)
        stack = apply_operation(stack, operation)
    parameters = tuple(CLOSED_ARGUMENTS.get(slot, ["x"])[0] for operation in operations for slot in operation.slots)
    assert disassemble_program(validate_program(assemble_program(tuple(operations), parameters))) == (
        tuple(operations),
        parameters,
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_weights_decode_to_well_formed_programs(seed):
    model = create_random_model(seed)
    with torch.no_grad():
        model.functions.head.bias[OPERATIONS.index(END)] = -20  # forces the longest programs
        translations = translate_batch(model, model.shared(get_word_encoder()(TEXTS)), TEXTS)
    for operations, parameters, *confidences in translations:
        assert 0 < len(operations) == len(assemble_program(operations, parameters)) <= MAX_OPERATIONS
        assert all(0 <= confidence <= 1.001 for confidence in confidences)


@given(st.lists(st.text("abcdegs", min_size=1, max_size=5), min_size=1, max_size=8).map(tuple), st.data())
def test_copy_indices_round_trip_for_any_short_span(words, data):
    start = data.draw(st.integers(0, len(words) - 1))
    parameter = " ".join(words[start : start + data.draw(st.integers(1, MAX_SPAN_LENGTH))])
    assert {decode_copy_index(index, words) for index in find_copy_indices(parameter, words)} == {parameter}


def test_copied_spans_include_singular_and_participle_forms():
    words = split_words("Which of the Teddy Bears sits on the man’s t-shirt?")
    assert words[-3:] == ("man", "'s", "t-shirt")
    assert all(list(find_copy_indices(parameter, words)) for parameter in ("teddy bear", "sitting on", "t-shirt"))
    assert [to_participle(verb) for verb in ("wears", "ride", "lie", "carries", "see")] == [
        "wearing", "riding", "lying", "carrying", "seeing",
    ]  # fmt: skip


def test_spelling_corrector_fixes_typos_and_keeps_valid_words():
    corrector = SpellingCorrector(["the", "color", "mug", "blanket", "money", "work"], dictionary={"colo"})
    assert corrector.correct_words(("teh", "colr", "blankrt", "mugg")) == ("the", "color", "blanket", "mug")
    assert corrector.correct_words(("colo", "monet", "wok", "nug", "axolotl")) == (
        "colo",
        "monet",
        "wok",
        "nug",
        "axolotl",
    )


def test_saved_model_loads_with_its_config(tmp_path):
    model = create_random_model(0)
    save_model(model, tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.config == model.config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=2e-3, rtol=1e-3)


def test_planner_file_stores_its_own_operation_table(tmp_path):
    operations = (END, get_operation("Count", 0), FIND)
    save_model(
        TranslationModel(PlannerConfig(phrases=PHRASES, words=("dog",), operations=operations, width=32)), tmp_path
    )
    model = load_model(tmp_path)
    assert model.config.operations == operations
    model.functions.head.bias[0] = -20  # rules out the open-ended plan
    for translation in translate_batch(model, model.shared(get_word_encoder()(TEXTS)), TEXTS):
        assert [operation.function for operation in translation.operations] == ["Find", "Count"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Is it 2.5, 1,200 or 3/4?", "is it 2.5 , 1200 or 3/4"),
        ("1½ cups at $4.", "1 1/2 cups at $ 4"),
        ("Who isn’t skiing?", "who is not skiing"),
    ],
)
def test_split_words_keeps_numbers_whole_and_expands_negations(text, expected):
    assert split_words(text) == tuple(expected.split())


def rewrite_file(path, tensors=None, **header):
    old_tensors, old_header = read_tensors(path)
    write_tensors(path, old_tensors | (tensors or {}), old_header | header)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "no planner.safetensors there"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "damaged"),
        (lambda path: save_file({"x": torch.zeros(1)}, path), "not written by"),
        (lambda path: save_file({"x": torch.zeros(1)}, path, {"counterlens": json.dumps([1])}), "not written by"),
        (lambda path: rewrite_file(path, format=99), "has format 99"),
        (
            lambda path: rewrite_file(path, operations=[*OPERATIONS[:-1], ("Guess", OPERATIONS[-1].slots)]),
            "unknown function Guess",
        ),
        (lambda path: rewrite_file(path, operations=OPERATIONS[::-1]), "do not match"),
        (lambda path: rewrite_file(path, width=64), "do not match"),
        (lambda path: rewrite_file(path, shared_layers=10**9), "do not match"),
        (lambda path: rewrite_file(path, {"shared.domains": torch.full((2, 32), torch.nan)}), "NaN or infinite"),
    ],
)
def test_corrupt_planner_file_raises_a_one_line_error(tmp_path, corrupt_file, message):
    save_model(create_random_model(0), tmp_path)
    corrupt_file(tmp_path / WEIGHTS)
    with pytest.raises(SetupError, match=message) as error_info:
        load_model(tmp_path)
    assert "\n" not in str(error_info.value)
