import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.errors import ProgramError
from counterlens.execution.scene_graph_backend import execute_program
from counterlens.images.boxes import Box
from counterlens.programs.parser import parse_program
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.programs.schema import (
    SIGNATURES,
    TEXT_FUNCTIONS,
    escape_choice_values,
    extract_branch,
    format_program,
    get_arguments,
    get_function_names,
    parse_image_filter,
    program_from_json,
    program_to_json,
    replace_step,
)

SCENE_GRAPH = SceneGraph(
    entities=(
        Entity(id="1", name="frog", attributes=("green", "small"), box=Box(0.0, 0.6, 0.1, 0.7)),
        Entity(id="2", name="frog", attributes=("blue",), box=Box(0.8, 0.6, 0.9, 0.7)),
        Entity(id="3", name="boat", attributes=("green", "wood"), box=Box(0.3, 0.1, 0.7, 0.4)),
        Entity(id="4", name="duck", attributes=("white",), box=Box(0.4, 0.1, 0.5, 0.2)),
    ),
    relations=(Triple("4", "on", "3"),),
    facts=(Triple("frog", "eats", "insects"),),
    complete=True,
)
EXPECTED_ANSWERS = {
    "Find(frogs), Count()": "2",
    "Find(animal), Filter(not green), Count()": "2",
    "Find(frog), Filter(left), Query(color)": "green",
    "Find(boat), Relate(animal, on, subject), Query(name)": "duck",
    "Find(duck), Relate(thing, on, object), Query(material)": "wood",
    "Find(boat), Relate(frog, to the right of, subject), Query(color)": "blue",
    "Find(duck), Verify(boat, on, object)": "yes",
    "Find(boat), Verify(green), Verify(wooden), And()": "yes",
    "Find(boat), Exist(), Find(dog), Exist(), And()": "no",
    "Find(dog), Exist(), Find(boat), Exist(), Or()": "yes",
    "Find(duck), Choose(black, white)": "white",
    "Find(duck), Find(boat), Choose(larger)": "boat",
    "Find(frog), Same(color)": "no",
    "Find(duck), Find(boat), Different(color)": "yes",
    "Find(frog), Filter(small), Find(boat), Common()": "color",
    "Find(frog), Count(), Find(duck), Count(), Compare(more)": "yes",
    "Find(frog), Count(), Find(duck), Count(), Add()": "3",
    "Find(frog), Count(), Find(duck), Count(), Subtract()": "1",
    "Find(frog), Filter(blue), Lookup(eats)": "insects",
    "Find(duck), Describe()": "a white duck",
}


@pytest.mark.parametrize(("text", "answer"), EXPECTED_ANSWERS.items())
def test_program_executes_and_round_trips_through_text_and_json(text, answer):
    program = parse_program(text)
    assert execute_program(program, SCENE_GRAPH) == answer
    assert parse_program(format_program(program)) == program_from_json(program_to_json(program)) == program


def test_examples_cover_every_function():
    assert {name for text in EXPECTED_ANSWERS for name in get_function_names(parse_program(text))} == set(
        SIGNATURES
    ) - TEXT_FUNCTIONS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Find(frog), Query(color)", "not unique"),
        ("Find(dog), Query(color)", "nothing found"),
        ("Find(duck), Verify(wood)", "does not say"),
        ("Find(duck), Choose(red, blue)", "neither"),
    ],
)
def test_strict_execution_raises_on_ambiguity(text, message):
    with pytest.raises(ProgramError, match=message):
        execute_program(parse_program(text), SCENE_GRAPH, strict=True)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [{"function": "__import__", "args": ["os"]}],
        [{"function": "Find", "args": ["frog"]}],
        [{"function": "Count", "inputs": [0]}],
        [{"function": "Find", "args": ["frog"]}] * 40 + [{"function": "Count", "inputs": [0]}],
        [{"function": "ReadSeries", "args": ["all"]}],
        "Find",
    ],
)
def test_program_from_json_rejects_malformed_steps(steps):
    with pytest.raises(ProgramError):
        program_from_json(steps)


@given(st.lists(st.sampled_from(["red", "person", "object", "subject"]), min_size=2, max_size=30))
def test_choose_takes_any_number_of_values(values):
    program = parse_program(f"Find(thing), Choose({', '.join(escape_choice_values(values))})")
    assert [value.split()[-1] for value in get_arguments(program, "value")] == values
    assert program_from_json(program_to_json(program)) == program


def test_arithmetic_steps_consume_their_operands_in_postfix_order():
    program = parse_program("Number(30), ReadNumber(scarf), readnumber(hat), Add(), Subtract()")
    assert [step.inputs for step in program] == [(), (), (), (1, 2), (0, 3)]
    assert program[2].function == "ReadNumber"


@pytest.mark.parametrize(("value", "expected"), [("image 1", 0), ("last image", -1), ("image 0", None), ("red", None)])
def test_parse_image_filter(value, expected):
    assert parse_image_filter(value) == expected


def test_replace_step_and_extract_branch_renumber_inputs():
    program = parse_program("Find(cat), Count(), Find(dog), Count(), Add()")
    branch = extract_branch(parse_program("Find(hat), Find(bed), Relate(dog, on, subject), Same(color)"), 2)
    expected = parse_program("Find(cat), Count(), Find(bed), Relate(dog, on, subject), Count(), Add()")
    assert replace_step(program, 2, branch) == expected


SCENE_FUNCTIONS = sorted(SIGNATURES.keys() - TEXT_FUNCTIONS)
ARGUMENT_STRATEGY = st.sampled_from(
    ["frog", "boat", "thing", "scene", "green", "color", "on", "subject", "more", "larger", "?"]
)
CALL_STRATEGY = st.builds(
    lambda name, args: f"{name}({', '.join(args)})",
    st.sampled_from(SCENE_FUNCTIONS),
    st.lists(ARGUMENT_STRATEGY, max_size=3),
)


STEP_STRATEGY = st.fixed_dictionaries(
    {
        "function": st.sampled_from([*SCENE_FUNCTIONS, "__import__"]),
        "args": st.lists(st.sampled_from(["frog", "color", "subject", "more", "", "left"]), max_size=4),
        "inputs": st.lists(st.integers(-2, 3) | st.none(), max_size=2),
    }
)


@given(st.lists(STEP_STRATEGY | st.integers(), max_size=3), st.booleans())
def test_any_json_gives_an_answer_or_a_program_error(steps, strict):
    with contextlib.suppress(ProgramError):
        assert execute_program(
            program_from_json([{"function": "Find", "args": ["frog"]}, *steps]), SCENE_GRAPH, strict=strict
        )


@given(
    st.text() | st.lists(CALL_STRATEGY, max_size=3).map(lambda calls: ", ".join(["Find(frog)", *calls])), st.booleans()
)
def test_any_text_gives_an_answer_or_a_program_error(text, strict):
    with contextlib.suppress(ProgramError):
        assert execute_program(parse_program(text), SCENE_GRAPH, strict=strict)
