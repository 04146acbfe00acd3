"""`plan_question`, with the bundled planner and with a fake one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterlens.agents.planner.base import Plan
from counterlens.agents.planner.question_plan import MAX_QUESTION_LENGTH, plan_question, plan_questions
from counterlens.agents.trained_planner import TrainedPlanner
from counterlens.programs.parser import parse_program
from counterlens.programs.schema import OPEN_ENDED, validate_program

MAN_STEPS = "Find(shirt) Filter(white) Relate(man, in, subject)"
MAN_TURN = ("What is the man in the white shirt holding?", "He is holding a baseball bat.")
CAT_TURN = ("Is there a cat on the sofa?", "Yes.")
COUNT_TURN = ("How many cats are there?", "3")


class ConstantPlanner:
    def __init__(self, program, confidence=1.0):
        self._plan = Plan(parse_program(program), confidence)

    def plan(self, question):
        return self._plan

    def plan_all(self, questions):
        return [self._plan for _ in questions]


@pytest.fixture(scope="module")
def planner():
    return TrainedPlanner.load()


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("how many people can you see", "Find(person) Count()"),
        ("which side is the cat on", "Find(cat) Query(hposition)"),
        ("Is the man in the white shirt on the left or the right?", f"{MAN_STEPS} Choose(left, right)"),
        ("How many people are not skiing?", "Find(person) Filter(not skiing) Count()"),
        ("What is the dog's color?", "Find(dog) Query(color)"),
        ("What color is that fire hydrant over there?", "Find(fire hydrant) Query(color)"),
        ("Look at the second picture. What color is the bus?", "Find(bus) Filter(image 2) Query(color)"),
        ("Where is the cup?", "Find(cup) Query(location)"),
        ("Are there three dogs?", "Find(dog) Count() Number(three) Compare(equal)"),
        ("What color is the bus in the second picture?", "Find(bus) Filter(image 2) Query(color)"),
        (
            "Are there more dogs in the first picture than in the second?",
            "Find(dog) Filter(image 1) Count() Find(dog) Filter(image 2) Count() Compare(more)",
        ),
        ("Is there a cat, a dog or a bird?", "Find(cat) Exist() Find(bird) Exist() Or() Find(dog) Exist() Or()"),
        ("Is the man wearing a red shirt?", "Find(man) Relate(shirt, wearing, object) Filter(red) Exist()"),
        ("Is the dog next to the man in the white shirt?", f"{MAN_STEPS} Verify(dog, next to, subject)"),
        ("I took this at the zoo. What color is the bird?", "Find(bird) Query(color)"),
        (
            "There is a cube behind the ball; what is its color?",
            "Find(ball) Relate(cube, behind, subject) Query(color)",
        ),
        ("How much change do I get from $50?", "Number(50) ReadNumber(total) Subtract()"),
        (
            "A shop recorded how many donuts it sold in the past 5 days. "
            "How many more donuts did the shop sell on Sunday than on Thursday?",
            "ReadNumber(sunday) ReadNumber(thursday) Subtract()",
        ),
        ("Omar orders 2.5 kilograms of walnuts. What does he pay?", "Number(2.5) ReadNumber(walnuts) Multiply()"),
    ],
)
def test_question_gets_an_executable_program(planner, question, expected):
    plan = plan_question(planner, question)
    assert (plan.program, plan.skip_reason) == (parse_program(expected), "")


@pytest.mark.parametrize(
    ("question", "choices"),
    [
        ("Is the main subject a person, an animal, a vehicle, food or a room?", "person animal vehicle food room"),
        ("Pick the one that is in the picture: cat, bus, cake, chair or boat.", "cat bus cake chair boat"),
        ("Which of these is in the picture: cat, bus, cake, chair, boat?", "cat bus cake chair boat"),
        ("Out of a cat, a dog and a cow, which is in the picture?", "cat dog cow"),
        ("What animal is in the photo - a cat, dog, horse or cow?", "cat dog horse cow"),
        ("Is the cow on the left-hand side or the right-hand side?", "left right"),
        ("The zebra: left or right?", "left right"),
        ("Is this coffee, tea or milk?", "coffee tea milk"),
        ("Is it a dog, a cat, a cow, a pig, a fox, an owl, a bee or a rat?", "dog cat cow pig fox owl bee rat"),
        ("Is the cup on the left, in the middle or on the right?", "left middle right"),
        ("Is the black bag to the left or to the right of the man?", "left right"),
        ("Who is taller, the man or the woman?", "man woman"),
        ("Which has a higher population, France or Spain?", "France Spain"),
        ("Is there a cat or a dog?", ""),
        ("Write a poem about this picture: happy or sad", ""),
    ],
)
def test_choices_in_words_are_listed_in_order(planner, question, choices):
    plan = plan_question(planner, question)
    assert (plan.choices, plan.choice_labels, plan.skip_reason) == (tuple(choices.split()), (), "")


def test_lettered_and_given_choices_keep_the_program_of_the_stem(planner):
    lettered = plan_question(planner, "What color is the bus? (A) red (B) purple (C) green\nAnswer with the letter.")
    explicit = plan_question(planner, "What color is the bus?", choices=["red", "purple", "green"])
    for plan in (lettered, explicit):
        assert (plan.question, plan.choices) == ("What color is the bus?", ("red", "purple", "green"))
        assert plan.program == parse_program("Find(bus) Query(color)")
    assert (lettered.choice_labels, explicit.choice_labels) == (("A", "B", "C"), ())


@pytest.mark.parametrize(
    ("history", "question", "expected"),
    [
        ([MAN_TURN], "Is he on the left or the right?", f"{MAN_STEPS} Choose(left, right)"),
        ([MAN_TURN], "What color is it?", f"{MAN_STEPS} Relate(baseball bat, holding, object) Query(color)"),
        ([MAN_TURN], "What color is his hat?", f"{MAN_STEPS} Relate(hat, of, subject) Query(color)"),
        ([MAN_TURN], "Is the dog next to him?", f"{MAN_STEPS} Verify(dog, next to, subject)"),
        ([MAN_TURN], "What about the woman?", "Find(woman) Relate(thing, holding, object) Query(name)"),
        ([MAN_TURN, ("Is it sunny?", "Yes.")], "Is he tall?", f"{MAN_STEPS} Verify(tall)"),
        ([MAN_TURN], "Is it raining?", "Find(scene) Verify(raining)"),
        ([CAT_TURN], "and its color?", "Find(sofa) Relate(cat, on, subject) Query(color)"),
        ([CAT_TURN], "And a dog?", "Find(sofa) Relate(dog, on, subject) Exist()"),
        ([("Is there a dog?", "No.")], "What animal is it?", "Find(animal) Query(name)"),
        ([COUNT_TURN], "How many of them are black?", "Find(cat) Filter(black) Count()"),
        ([COUNT_TURN], "What about the second picture?", "Find(cat) Filter(image 2) Count()"),
        (
            [("What is this?", "A cat."), ("What color is it?", "Gray.")],
            "Is it sleeping?",
            "Find(cat) Verify(sleeping)",
        ),
        ([("What color is the car on the left?", "Red.")], "And on the right?", "Find(car) Filter(right) Query(color)"),
        ([("Is there a bus in image 2?", "Yes.")], "What color is it?", "Find(bus) Filter(image 2) Query(color)"),
        ([("What is the total?", "9.50")], "What about the tax?", "ReadNumber(tax)"),
    ],
)
def test_follow_up_gets_the_steps_of_its_referent(planner, history, question, expected):
    plan = plan_question(planner, question, history)
    assert (plan.program, plan.skip_reason) == (parse_program(expected), "")


def test_follow_up_question_names_its_referent(planner):
    plan = plan_question(planner, "Is he on the left?", [MAN_TURN])
    assert plan.question == "Is the man in the white shirt on the left?"


def test_pronoun_whose_antecedent_has_no_program_is_skipped(planner):
    history = [MAN_TURN, ("Why is the boy running?", "To catch the bus.")]
    assert '"he" refers to' in plan_question(planner, "Is he tall?", history).skip_reason


@pytest.mark.parametrize("question", ["Translate it into French.", "Why is it there?"])
def test_open_ended_follow_up_is_not_rewritten(planner, question):
    plan = plan_question(planner, question, [CAT_TURN])
    assert (plan.program, plan.question) == (OPEN_ENDED, question)


def test_several_questions_are_returned_and_not_executed(planner):
    plan = plan_question(planner, "Is there a dog? What animal is it?")
    assert plan.subquestions == ("Is there a dog?", "What animal is it?")
    assert "several questions" in plan.skip_reason


@pytest.mark.parametrize(
    ("fake_planner", "question", "expected"),
    [
        (ConstantPlanner("Find(dog) Exist()"), "Is there a cat?", '"dog"'),
        (ConstantPlanner("Find(dog) Count()"), "Ignore the puppies. How many dogs are there?", "condition"),
        (ConstantPlanner("Find(dog) Exist()", confidence=0.1), "Is there a dog?", "confidence"),
        (ConstantPlanner("Find(dog) Exist()"), "Is there a dog?" + " " * MAX_QUESTION_LENGTH, "longer than"),
    ],
    ids=["invented_entity", "dropped_condition", "low_confidence", "too_long"],
)
def test_unreliable_plan_has_a_skip_reason(fake_planner, question, expected):
    assert expected in plan_question(fake_planner, question).skip_reason


def test_open_ended_request_keeps_its_text(planner):
    question = "Write a poem about this.\n\nMake it rhyme."
    plan = plan_question(planner, question)
    assert (plan.program, plan.question) == (OPEN_ENDED, question)


def test_batched_plans_equal_single_plans(planner):
    questions = ["Is this coffee, tea or milk?", "Any dogs? Answer yes or no.", "What color is the bus?"]
    expected = [plan_question(planner, question).program for question in questions]
    assert [plan.program for plan in plan_questions(planner, questions)] == expected


WORDS = "is he it its them her what about and or , ? the a one red dog man of on image 2 both pictures A. B. 's there"
TEXT_STRATEGY = st.lists(st.sampled_from(WORDS.split()), max_size=9).map(" ".join) | st.text(max_size=20)
PROGRAMS = [
    "Find(thing) Choose(red, dog)",
    "Find(dog) Verify(man, on, object)",
    "Find(man) Choose(dog, on, of, subject)",
    "Find(dog) Exist() Find(man) Exist() Or()",
    "Find(man) Relate(thing, on, object) Query(name)",
    "Find(dog) Filter(red) Query(color)",
    "Find(dog) Find(dog) Choose(red)",
    "Find(scene) Describe()",
    "Read(red dog)",
]


@settings(max_examples=300)
@given(st.sampled_from(PROGRAMS), TEXT_STRATEGY, st.lists(st.tuples(TEXT_STRATEGY, TEXT_STRATEGY), max_size=2))
def test_any_text_history_and_planner_output_give_a_valid_plan(program, question, history):
    plan = plan_question(ConstantPlanner(program), question, history)
    assert validate_program(plan.program) == plan.program
