"""The bundled planner, and the `plan` command."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from counterlens.agents.planner.loading import load_planner
from counterlens.agents.planner.nearest import NearestPlanner
from counterlens.agents.planner.storage import DEFAULT_PLANNER_DIRECTORY, WEIGHTS
from counterlens.agents.trained_planner import TrainedPlanner
from counterlens.apps.cli.main import app
from counterlens.errors import InputError
from counterlens.evaluation.planning import ReferenceProgram, are_equivalent, score_programs
from counterlens.programs.pairs import Example, Pair
from counterlens.programs.parser import parse_program
from counterlens.programs.schema import OPEN_ENDED, program_from_json, validate_program
from counterlens.retrieval.store import PairStore

EXPECTED_PROGRAMS = {
    "How many green frogs are there?": "Find(frog) Filter(green) Count()",
    "waht colour is the wheelbarrow": "Find(wheelbarrow) Query(color)",
    "Is there a quokka or a zorblat in this photo?": "Find(quokka) Exist() Find(zorblat) Exist() Or()",
    "Is the jug to the left of the wok shiny?": "Find(wok) Relate(jug, to the left of, subject) Verify(shiny)",
    "Is the canoe both yellow and wet?": "Find(canoe) Verify(yellow) Verify(wet) And()",
    "Is the lantern red or purple?": "Find(lantern) Choose(red, purple)",
    "Are the mitten and the sled the same color?": "Find(mitten) Find(sled) Same(color)",
    "Do the mitten and the sled have different colors?": "Find(mitten) Find(sled) Different(color)",
    "What do the mitten and the sled have in common?": "Find(mitten) Find(sled) Common()",
    "are there more geese than swans": "Find(goose) Count() Find(swan) Count() Compare(more)",
    "What does the drummer hold?": "Find(drummer) Relate(thing, holding, object) Query(name)",
    "Is the sled red, green or blue?": "Find(sled) Choose(red, green, blue)",
    "What does the sign say?": "Read(sign)",
    "How much do 3 mittens cost?": "Number(3) ReadNumber(mittens) Multiply()",
    "What is the median of the numbers?": "ReadSeries(all) Aggregate(median)",
}


@pytest.fixture(scope="module")
def planner():
    return load_planner(None, get_store=pytest.fail)


def test_default_planner_is_trained_and_under_15_megabytes(planner):
    assert isinstance(planner, TrainedPlanner)
    assert (DEFAULT_PLANNER_DIRECTORY / WEIGHTS).stat().st_size <= 15e6


@pytest.mark.parametrize("question", EXPECTED_PROGRAMS)
def test_plan_returns_the_expected_program(planner, question):
    plan = planner.plan(question)
    assert plan.program == parse_program(EXPECTED_PROGRAMS[question])
    assert plan.confidence > 0.5


@pytest.mark.parametrize(
    "question",
    ["Describe this picture.", "Write a sonnet about the lighthouse", "Explain this meme", "¿Cuántos gatos hay?",
     "図の中に何がありますか", "", "?!", "🙂", "is there a dog " * 40],
)  # fmt: skip
def test_unsupported_question_gets_the_open_ended_plan(planner, question):
    assert planner.plan(question).program == OPEN_ENDED


@given(st.text(max_size=80) | st.lists(st.sampled_from(" ".join(EXPECTED_PROGRAMS).split()), max_size=20).map(" ".join))
def test_any_text_gets_a_well_formed_plan(planner, text):
    plan = planner.plan(text)
    assert validate_program(plan.program) == plan.program
    assert 0 <= plan.confidence <= 1


def test_batched_plans_equal_sequential_plans(planner):
    questions = [*EXPECTED_PROGRAMS, "", *EXPECTED_PROGRAMS]
    sequential_plans = [planner.plan(question) for question in questions]
    with ThreadPoolExecutor(8) as pool:
        concurrent = list(pool.map(planner.plan, questions))
    for batched_plans in (planner.plan_all(questions), concurrent):
        assert [plan.program for plan in batched_plans] == [plan.program for plan in sequential_plans]
        assert [plan.confidence for plan in batched_plans] == pytest.approx(
            [plan.confidence for plan in sequential_plans], abs=0.02
        )


def test_nearest_planner_adapts_a_stored_program(tmp_path):
    store = PairStore(tmp_path / "store", create=True)
    example = Example(
        image="0" * 64, question="Is there a cube?", program=parse_program("Find(cube) Exist()"), answer="no"
    )
    store.add([Pair(original=example)])
    nearest = load_planner("nearest", lambda: store)
    assert isinstance(nearest, NearestPlanner)
    plans = nearest.plan_all(["Is there a llama?", "Write a poem"])
    assert [plan.program for plan in plans] == [parse_program("Find(llama) Exist()"), OPEN_ENDED]


def test_plan_command_prints_a_row_for_each_line(tmp_path):
    path = tmp_path / "questions.txt"
    path.write_text("\r\n\r\n".join(EXPECTED_PROGRAMS), encoding="utf-8-sig", newline="")
    rows = [json.loads(line) for line in CliRunner().invoke(app, ["plan", "--file", str(path)]).stdout.splitlines()]
    assert {row["question"]: program_from_json(row["program"]) for row in rows} == {
        question: parse_program(text) for question, text in EXPECTED_PROGRAMS.items()
    }


@pytest.mark.parametrize("arguments", [[], [" "], ["Is it red?", "--file", "questions.txt"], ["--file", "missing.txt"]])
def test_plan_command_rejects_invalid_arguments(arguments):
    assert isinstance(CliRunner().invoke(app, ["plan", *arguments]).exception, InputError)


def test_equivalence_ignores_only_operand_order_plurals_and_synonyms():
    disjunction = parse_program("Find(sofas) Exist() Find(dog) Exist() Or()")
    assert are_equivalent(disjunction, parse_program("Find(dog) Exist() Find(couch) Exist() Or()"))
    assert not are_equivalent(disjunction, parse_program("Find(dog) Exist() Find(chair) Exist() Or()"))
    subtraction = "Find({}) Count() Find({}) Count() Subtract()"
    assert not are_equivalent(
        parse_program(subtraction.format("cat", "dog")), parse_program(subtraction.format("dog", "cat"))
    )


def test_score_programs_counts_a_malformed_reference_as_incorrect():
    predicted = parse_program("Find(dogs) Exist()")
    functions = ("Find", "Exist")
    references = [
        ReferenceProgram("", functions, program) for program in (predicted, parse_program("Find(dog) Exist()"), None)
    ]
    scores = score_programs(
        [predicted] * 4, [*references, ReferenceProgram("", ("Find", "Count"), parse_program("Find(dogs) Count()"))]
    )
    assert scores == {"questions": 4, "functions": 75, "exact": 25, "equivalent": 50}
