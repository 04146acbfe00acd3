"""`auto` with a planner, a detector and a model that enter through `GraphContext`. Nothing is patched."""

import json

import pytest
from langchain_core.language_models import FakeListChatModel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from PIL import Image, ImageOps

from counterlens import GraphContext, Settings, build_graph, redo
from counterlens.agents.planner.base import Plan
from counterlens.decoders.messages import get_prompt_images
from counterlens.decoders.types import CompletionOutput
from counterlens.errors import InputError
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.programs.parser import parse_program
from tests.fake_detector import CIRCLE, SQUARE, ScriptedDetector
from tests.fake_local_model import FakeLocalModel

COLOR = "What color is the ball?"
SIDE = "Is the ball on the left or the right?"
ABSENT_SIDE = "Is the banana on the left or the right?"
EXISTS = "Is there a ball?"
COUNT = "How many balls are there?"
PROGRAMS = {
    COLOR: "Find(ball), Query(color)",
    "What color is the ball in the picture?": "Find(ball), Query(color)",
    SIDE: "Find(ball), Choose(left, right)",
    ABSENT_SIDE: "Find(banana), Choose(left, right)",
    EXISTS: "Find(ball), Exist()",
    COUNT: "Find(balls), Count()",
    "Is the blue ball on the left or the right?": "Find(ball), Filter(blue), Choose(left, right)",
    "Is the man with the red ball on the left or the right?": (
        "Find(ball), Filter(red), Relate(man, with, subject), Choose(left, right)"
    ),
    "How many balls are not red?": "Find(balls), Filter(not red), Count()",
    "How many people are not skiing?": "Find(people), Filter(not skiing), Count()",
    "How many balls are on the banana?": "Find(banana), Relate(balls, on, subject), Count()",
    "Are there more balls than boxes?": "Find(balls), Count(), Find(boxes), Count(), Compare(more)",
    "Is there a cat or a ball?": "Find(cat), Exist(), Find(ball), Exist(), Or()",
    "Are there both a cat and a ball?": "Find(cat), Exist(), Find(ball), Exist(), And()",
    "Is the ball to the right of the box?": "Find(ball), Verify(box, to the right of, object)",
    "Which furniture is left of the box?": "Find(box), Relate(furniture, to the left of, subject), Query(name)",
    "Which fruit is this?": "Find(fruit), Query(name)",
    "Is the ball green or yellow?": "Find(ball), Choose(green, yellow)",
    "What animal is it?": "Find(animal), Query(name)",
    "Is there a dog?": "Find(dog), Exist()",
    "Is the lamp on?": "Find(unicorn), Verify(on)",
}
ONE_BALL = {"ball": [(0.95, CIRCLE)], "box": [(0.95, SQUARE)]}
TWO_BALLS = {"ball": [(0.95, CIRCLE), (0.95, SQUARE)]}
THREAD = {"configurable": {"thread_id": "1"}}


class ScriptedPlanner:
    def plan(self, question):
        programs = {text.lower(): program for text, program in PROGRAMS.items()}
        return Plan(parse_program(programs.get(question.lower(), "Find(scene), Describe()")), 1.0)

    def plan_all(self, questions):
        return [self.plan(question) for question in questions]


def create_graph(answers, boxes=ONE_BALL, checkpointer=None, model=None, **settings):
    context = GraphContext(
        planner=ScriptedPlanner(), detector=ScriptedDetector(boxes), model=model or FakeLocalModel(answers)
    )
    return build_graph(Settings(**settings), checkpointer, context=context)


@pytest.fixture
def ask(photo):
    def invoke(question, answers, boxes=ONE_BALL, inputs=None, **settings):
        graph = create_graph(answers, boxes, **settings)
        result = graph.invoke({"images": [photo], "question": question} | (inputs or {}))
        assert json.loads(json.dumps(result)) == result
        return result

    return invoke


def test_evidence_corrects_the_direct_answer_and_is_the_rationale(ask):
    result = ask(SIDE, {SIDE: {"Right": 0.7, "Left": 0.3}})
    assert (result["value"], result["route"], result["writer"]) == ("left", "evidence", "steps")
    assert result["answer"] == "The ball is on the left."
    assert result["rationale"] == "Found the ball on the left.\nThe ball is on the left."
    assert result["evidence"][0] == {
        "step": "Find(ball)",
        "text": "Found the ball on the left.",
        "probability": 0.95,
        "image": 0,
        "box": list(CIRCLE),
    }
    assert not result["overruled"]
    assert list(result["seconds"]) == ["prepare", "plan", "glance", "execute", "rationalise", "check", "answer"]


def test_brief_changes_only_the_wording(ask):
    sentence, brief = (ask(SIDE, {SIDE: {"Right": 0.7, "Left": 0.3}}, brief=value) for value in (False, True))
    assert brief["answer"] == "Left"
    for key in ("value", "confidence", "rationale", "evidence"):
        assert brief[key] == sentence[key]


@pytest.mark.parametrize(
    ("question", "answers", "expected"),
    [
        (SIDE, {SIDE: {"Right": 0.51, "Left": 0.49}}, "right"),
        (EXISTS, {EXISTS: 0.49}, False),
        (COLOR, {COLOR: {"Green": 0.4, "Red": 0.39}}, "green"),
        (ABSENT_SIDE, {ABSENT_SIDE: {"Left": 0.6, "Right": 0.4}, "there a banana": 0.001}, "left"),
    ],
)
def test_lambda_zero_is_the_direct_answer(ask, question, answers, expected):
    assert ask(question, answers, rationale_weight=0)["value"] == expected


def test_an_overruled_rationale_says_so(ask):
    result = ask(SIDE, {SIDE: {"Right": 0.99, "Left": 0.01}}, rationale_weight=0.1)
    assert (result["value"], result["overruled"]) == ("right", True)
    assert result["rationale"].endswith('points to "left", but weighed with the whole image the answer is "right".')
    assert any("points to" in note for note in result["notes"])


def test_lambda_follows_the_reliability_of_the_evidence(ask):
    answers = {SIDE: {"Right": 0.7, "Left": 0.3}}
    certain, doubtful = (ask(SIDE, answers, {"ball": [(probability, CIRCLE)]}) for probability in (0.95, 0.1))
    assert certain["rationale_weight"] > 2 * doubtful["rationale_weight"] > 0


def test_a_question_about_an_absent_object_has_a_null_value(ask):
    result = ask(ABSENT_SIDE, {ABSENT_SIDE: {"Left": 0.999, "Right": 0.001}, "there a banana": 0.001})
    assert (result["value"], result["answer"]) == (None, "There is no banana in the image.")
    assert [(item["step"], item["box"]) for item in result["evidence"]] == [("Find(banana)", None)]
    assert result["confidence"] > 0.9


def test_an_object_that_only_the_detector_misses_is_not_declared_absent(ask):
    result = ask(ABSENT_SIDE, {ABSENT_SIDE: {"Left": 0.9, "Right": 0.1}, "there a banana": 0.998})
    assert result["value"] == "left"
    assert "Could not locate the banana." in result["rationale"]


def test_a_confident_glance_exits_only_if_nothing_is_presupposed(ask):
    assert ask(EXISTS, {EXISTS: 1 - 1e-9}, profile=None, early_exit=False)["route"] == "evidence"
    assert ask(SIDE, {SIDE: {"Left": 1 - 1e-9, "Right": 1e-9}})["route"] == "evidence"


def test_a_profile_sets_the_early_exit_threshold(ask, tmp_path):
    (tmp_path / "profile.json").write_text('{"format": 2, "early_exit_threshold": 0.6}')
    result = ask(EXISTS, {EXISTS: 0.99}, profile=tmp_path / "profile.json")
    assert (result["value"], result["route"], result["rationale"], result["evidence"]) == (True, "glance", None, [])


@pytest.mark.parametrize(
    ("question", "boxes", "direct_answer", "expected"),
    [
        ("Is the blue ball on the left or the right?", TWO_BALLS, {"Left": 0.6, "Right": 0.4}, "right"),
        (
            "Is the man with the red ball on the left or the right?",
            TWO_BALLS | {"man": [(0.9, CIRCLE.expand(0.1)), (0.95, SQUARE.expand(0.1))]},
            {"Right": 0.6, "Left": 0.4},
            "left",
        ),
        ("How many balls are not red?", TWO_BALLS, {"2": 0.5, "1": 0.3}, 1),
        ("How many balls are on the banana?", TWO_BALLS, {"2": 0.5, "0": 0.1}, 0),
        ("Are there more balls than boxes?", TWO_BALLS | {"box": [(0.95, SQUARE)]}, 0.4, True),
        ("Is there a cat or a ball?", ONE_BALL, 0.4, True),
        ("Are there both a cat and a ball?", ONE_BALL, 0.6, False),
        ("Is the ball to the right of the box?", ONE_BALL, 0.7, False),
        (COLOR, ONE_BALL, {"Green": 0.6, "Red": 0.1}, "red"),
    ],
)
def test_steps_compose(ask, question, boxes, direct_answer, expected):
    result = ask(question, {question: direct_answer, "there a cat": 0.01, "there a banana": 0.001}, boxes)
    assert (result["value"], result["route"]) == (expected, "evidence")


def test_a_disjunction_is_answered_with_the_branch_that_holds(ask):
    assert ask("Is there a cat or a ball?", {"there a cat": 0.3})["answer"] == "Yes, there is a ball."


def test_a_count_above_nine_has_a_box_for_each_instance(ask):
    boxes = {"ball": [(0.99, Box(index / 12, 0.4, (index + 0.9) / 12, 0.6)) for index in range(12)]}
    result = ask(COUNT, {COUNT: {"10": 0.3, "8": 0.2}}, boxes)
    assert (result["value"], result["answer"]) == (12, "There are 12 balls.")
    assert sum(item["step"] == "Count()" and item["box"] is not None for item in result["evidence"]) == 12


def test_a_class_that_the_detector_cannot_see_is_not_counted_as_zero(ask):
    result = ask(COUNT, {COUNT: {"3": 0.6, "0": 0.3}, "there balls": 0.999}, boxes={"ball": [(0.2, CIRCLE)]})
    assert (result["value"], result["overruled"]) == (3, False)
    assert "There are 0 balls" not in result["rationale"]


def test_a_negated_predicate_is_checked_on_a_close_up_of_each_object(ask):
    def get_skiing_probability(images):
        red, _, blue = images[0].decode().resize((1, 1)).getpixel((0, 0))
        return 0.99 if red > blue else 0.01

    question = "How many people are not skiing?"
    answers = {question: {"2": 0.5, "1": 0.3}, "Is the person skiing?": get_skiing_probability}
    result = ask(question, answers, {"person": [(0.99, CIRCLE), (0.99, SQUARE)]})
    assert result["value"] == 1
    assert result["evidence"][-1]["box"] == list(SQUARE)


def test_the_second_picture_is_the_one_that_is_measured(ask, photo):
    mirrored = ImageOps.mirror(Image.open(photo))
    boxes = {"ball": [(0.95, CIRCLE)]}
    answers = {"What color": {"Red": 0.6, "Blue": 0.3}}
    result = ask("What color is the ball in the second picture?", answers, boxes, {"images": [photo, mirrored]})
    assert result["value"] == "blue"
    assert {item["image"] for item in result["evidence"]} == {1}


def test_a_name_of_another_type_gives_way_to_a_detected_one(ask):
    question = "Which furniture is left of the box?"
    boxes = ONE_BALL | {"chair": [(0.9, CIRCLE)], "table": [(0.9, Box(0.92, 0.1, 1, 0.9))]}
    assert ask(question, {question: {"Laptop": 0.6, "Table": 0.15, "Chair": 0.1}}, boxes)["value"] == "chair"


def test_a_name_that_the_ontology_lacks_is_kept(ask):
    question = "Which fruit is this?"
    boxes = {"rambutan": [(0.9, CIRCLE)], "apple": [(0.3, CIRCLE)]}
    assert ask(question, {question: {"Rambutan": 0.8, "Apple": 0.05}}, boxes)["value"] == "rambutan"


def test_a_third_color_stands_against_two_wrong_options(ask):
    question = "Is the ball green or yellow?"
    assert ask(question, {question: {"Red": 0.99, "Green": 0.002, "Yellow": 0.001}})["value"] == "red"


def test_lettered_options_are_answered_with_letter_and_text(ask):
    question = f"{COLOR} (A) green (B) purple (C) red (D) yellow (E) black"
    result = ask(question, {"Choices:": {"A": 0.5, "C": 0.3, "B": 0.1}})
    assert (result["value"], result["answer"]) == ("red", "C. red")


@pytest.mark.parametrize("extra_choice_count", [0, 40])
def test_any_number_of_given_choices_bounds_the_value(ask, extra_choice_count):
    choices = ["Green", "Red", *(f"shade {index}" for index in range(extra_choice_count))]
    answers = {"Choices:": {"A": 0.6, "B": 0.4, "Green.": 0.6, "Red.": 0.4}}
    assert ask(COLOR, answers, inputs={"choices": choices})["value"] == "Red"


def test_a_follow_up_is_planned_with_its_history(photo):
    answers = {"left or the right": {"Right": 0.6, "Left": 0.4}, COLOR: {"Red": 0.9}}
    graph = create_graph(answers, checkpointer=InMemorySaver())
    graph.invoke({"images": [photo], "question": COLOR}, THREAD)
    result = graph.invoke({"question": "Is it on the left or the right?"}, THREAD)
    assert (result["value"], result["program"][0]["args"]) == ("left", ["ball"])


def test_two_questions_in_one_are_both_answered_and_not_executed(ask):
    result = ask("Is there a dog? What animal is it?", {"a dog": 0.05, "What animal": {"Cat": 0.9}})
    assert (result["answer"], result["evidence"]) == ("No; Cat.", [])


def test_a_plan_with_an_invented_entity_is_not_executed(ask):
    result = ask("Is the lamp on?", {"lamp": 0.8})
    assert (result["value"], result["route"], result["evidence"]) == (True, "glance", [])
    assert any("not run" in note for note in result["notes"])


def test_an_open_ended_request_gets_the_direct_answer(ask):
    result = ask("Write a poem.", {"poem": {"Roses are red.": 0.5}})
    assert (result["value"], result["answer"], result["route"]) == ("Roses are red.", "Roses are red.", "glance")


def test_a_supplied_rationale_prevails_over_a_confident_image_stream(ask):
    answers = {"Context: It is purple.": {"Purple": 0.8, "Red": 0.05}, COLOR: {"Red": 0.999}}
    result = ask(COLOR, answers, inputs={"rationale": "It is purple."})
    assert (result["value"], result["writer"], result["overruled"]) == ("purple", "supplied", False)


def test_a_word_from_the_rationale_stream_does_not_answer_a_number_question(ask):
    rationale = "There are 3 balls."
    answers = {
        f"{rationale}\n{COUNT}\nAnswer the question using a single word": {"Balls": 0.9, "3": 0.01},
        rationale: {"3": 0.9},
        COUNT: {"1": 0.9},
    }
    assert ask(COUNT, answers, inputs={"rationale": rationale})["value"] == 3


def test_a_method_without_a_rationale_refuses_one(ask):
    with pytest.raises(InputError, match="direct uses no rationale"):
        ask(COLOR, {}, inputs={"rationale": "It is purple."}, method="direct")


def test_review_pauses_on_the_trace_and_redo_reweighs_it(photo):
    answers = {"Context: It is on the right.": {"Right": 0.9, "Left": 0.1}, SIDE: {"Right": 0.7, "Left": 0.3}}
    graph = create_graph(answers, checkpointer=InMemorySaver(), review=True)
    paused = graph.invoke({"images": [photo], "question": SIDE}, THREAD)
    assert paused["__interrupt__"][0].value["rationale"].startswith("Found the ball")
    assert graph.invoke(Command(resume=True), THREAD)["value"] == "left"
    assert graph.invoke(redo(rationale_weight=0), THREAD)["overruled"]
    restored = graph.invoke(redo(rationale_weight=3), THREAD)
    assert (restored["value"], "points to" in restored["rationale"]) == ("left", False)
    edited = graph.invoke(redo("It is on the right."), THREAD)
    assert (edited["value"], edited["evidence"], edited["writer"]) == ("right", [], "supplied")


def test_the_trace_can_be_a_scene_graph(ask):
    result = ask(COLOR, {COLOR: {"Red": 0.9}}, rationale_kind="scene-graph")
    assert json.loads(result["rationale"]) == {"objects": [{"name": "ball", "attributes": ["red"]}], "relations": []}


def test_a_remote_writer_gets_the_evidence_and_the_example_pairs(ask):
    requests = []

    class RecordingChatModel(FakeListChatModel):
        def _call(self, messages, *args, **kwargs):
            requests.append(messages[-1].content)
            return "The ball is at the left edge."

    answers = {"Context: The ball is at the left": {"Left": 0.9, "Right": 0.1}, SIDE: {"Right": 0.7, "Left": 0.3}}
    result = ask(SIDE, answers, rationale_model=RecordingChatModel(responses=[]), shots=1)
    assert (result["value"], result["route"], len(result["examples"])) == ("left", "answer", 1)
    [blocks] = requests
    assert "Found the ball on the left." in blocks[-1]["text"]
    assert sum(block["type"] == "image" for block in blocks) == 3


def test_a_remote_answering_model_gets_the_evidence_in_its_prompt(photo):
    prompts = []

    class TextOnlyModel:
        def generate(self, prompt, sampling_params, on_token=None):
            prompts.append(prompt)
            return CompletionOutput("Left.", None, False)

    result = create_graph({}, model=TextOnlyModel()).invoke({"images": [photo], "question": SIDE})
    [prompt] = prompts
    assert "The ball is on the left." in prompt[-1].parts[-1]
    assert [image.digest for image in get_prompt_images(prompt)] == [ImageInput.read(photo).digest]
    assert (result["value"], result["confidence"]) == ("left", None)


def test_abstaining_withholds_the_value(ask):
    result = ask(SIDE, {SIDE: {"Right": 0.5, "Left": 0.5}}, boxes={}, abstain_below=0.9)
    assert (result["value"], result["answer"], result["abstained"]) == (None, "I am not sure.", True)


def test_a_composed_answer_keeps_to_the_token_limit_and_stop_sequences(ask):
    answers = {SIDE: {"Left": 0.9, "Right": 0.1}}
    assert ask(SIDE, answers, answer_tokens=2)["answer"] == "Left"
    assert ask(SIDE, answers, stop=["."])["answer"] == "The ball is on the left"
