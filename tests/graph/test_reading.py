"""The reading route, with a planner, a recognizer and a model that enter through `GraphContext`."""

import pytest
from langchain_core.language_models import FakeListChatModel
from langgraph.checkpoint.memory import InMemorySaver
from PIL import Image

from counterlens import GraphContext, Settings, build_graph, redo
from counterlens.agents.planner.base import Plan
from counterlens.decoders.messages import get_prompt_images
from counterlens.errors import SetupError
from counterlens.programs.parser import parse_program
from tests.fake_detector import ScriptedDetector
from tests.fake_local_model import FakeLocalModel
from tests.fake_recognizer import RECEIPT, ScriptedRecognizer
from tests.image_files import create_document, create_text_pdf

PAGE = Image.new("1", (1500, 2000), 1)
THREAD = {"configurable": {"thread_id": "1"}}
CASHIER = "Who was the cashier?"
SCORES = """
    Player     Points
    Ana          12
    Ben          30
    Chen         21
    Dara         21
    Total        84
"""


class ConstantPlanner:
    def __init__(self, program):
        self.program = parse_program(program)

    def plan(self, question):
        return Plan(self.program, 1.0)

    def plan_all(self, questions):
        return [self.plan(question) for question in questions]


def create_graph(model, recognizer=None, program="Find(scene), Describe()", checkpointer=None, **settings):
    context = GraphContext(
        planner=ConstantPlanner(program),
        detector=ScriptedDetector({}),
        model=model,
        recognizer=recognizer or ScriptedRecognizer(RECEIPT),
    )
    return build_graph(Settings(**settings), checkpointer, context=context)


def ask(graph, question, **inputs):
    return graph.invoke({"images": [PAGE], "question": question, **inputs}, THREAD)


def get_prompt_text(prompt):
    return "".join(part for part in prompt[-1].parts if isinstance(part, str))


def test_answer_is_spelled_as_printed_and_has_its_box():
    model = FakeLocalModel({CASHIER: {"Marin.": 0.95}})
    result = ask(create_graph(model), CASHIER)
    assert (result["value"], result["answer"], result["route"]) == ("Maren", "Maren", "evidence")
    assert result["rationale"] == 'Read "Maren" in the line "Cashier: Maren".'
    assert result["evidence"][0]["box"] == pytest.approx([4 / 80, 6 / 20, 18 / 80, 6.8 / 20])
    [prompt] = model.prompts
    assert "Cashier: Maren" in get_prompt_text(prompt)


def test_amount_is_a_number_and_a_date_loses_its_time():
    graph = create_graph(FakeLocalModel({"lantern": {"4.25.": 0.95}, "date": {"03/11/2024 14:05.": 0.95}}))
    assert ask(graph, "What is the price of the lantern?")["value"] == 4.25
    assert ask(graph, "On what date did Maren work?")["value"] == "03/11/2024"


def test_identifier_on_a_photograph_stays_text():
    graph = create_graph(FakeLocalModel({"plate": {"7305726.": 0.9}}), ScriptedRecognizer("7305126"))
    assert ask(graph, "What is the license plate number?")["value"] == "7305126"


def test_doubtful_answer_gets_a_close_up():
    def answer_by_view(images):
        return {"Tax.": 0.2} if images[0].size == PAGE.size else {"Maren.": 0.9}

    assert ask(create_graph(FakeLocalModel({CASHIER: answer_by_view})), CASHIER)["value"] == "Maren"


def test_image_edge_option_prevents_a_close_up():
    model = FakeLocalModel({CASHIER: {"Maren.": 0.2}})
    ask(create_graph(model), CASHIER, options={"image_edge": 256})
    assert [image.edge for prompt in model.prompts for image in get_prompt_images(prompt)] == [256]


def test_absent_field_has_a_null_value():
    result = ask(create_graph(FakeLocalModel({"warranty": {"555-010-4477.": 0.9}})), "What is the warranty period?")
    assert (result["value"], result["answer"]) == (None, "That is not shown in the image.")


@pytest.mark.parametrize(
    ("text", "question", "program", "expected"),
    [
        (RECEIPT, "What change is due from 50?", "Number(50), ReadNumber(total), Subtract()", 37.25),
        (RECEIPT, "What do 3 lanterns cost?", "Number(3), ReadNumber(lanterns), Multiply()", 12.75),
        (RECEIPT, "Is the rope dearer than the lantern?", "ReadNumber(rope), ReadNumber(lantern), Compare(more)", True),
        (SCORES, "What is the sum of the points?", "ReadSeries(points), Aggregate(sum)", 84),
        (SCORES, "What is the median?", "ReadSeries(all), Aggregate(median)", 21),
        (SCORES, "What is the gap of Ana and Ben?", "ReadNumber(Ana), ReadNumber(Ben), Difference()", 18),
        (SCORES, "Who has the most points?", "ReadSeries(points), ArgMax()", "Ben"),
        (SCORES, "Who has the second lowest score?", "ReadSeries(all), ArgMax()", "Chen"),
        (SCORES, "Who has fewer points, Ben or Chen?", "ReadSeries(points), ArgMin()", "Chen"),
        (SCORES, "How many have over 20?", "ReadSeries(all), Number(20), Keep(more), Aggregate(count)", 3),
    ],
)
def test_interpreter_computes_without_the_model(text, question, program, expected):
    model = FakeLocalModel({"": {"12.75.": 0.9}})
    result = ask(create_graph(model, ScriptedRecognizer(text), program), question)
    assert result["value"] == expected
    assert result["evidence"][0]["box"]
    assert model.prompts == []


def test_program_that_cannot_run_falls_back_to_reading():
    model = FakeLocalModel({"": {"Ben.": 0.9}})
    graph = create_graph(model, ScriptedRecognizer(SCORES), "ReadNumber(Ben), Number(0), Divide()")
    assert ask(graph, "What is Ben over 0?")["value"] == "Ben"


def test_label_that_the_plan_split_is_not_added_to_itself():
    recognizer = ScriptedRecognizer("Salt and pepper    4\nOil                9")
    graph = create_graph(FakeLocalModel({"": {"4.": 0.9}}), recognizer, "ReadNumber(salt), ReadNumber(pepper), Add()")
    assert ask(graph, "What is the cost of salt and pepper?")["value"] == 4


def test_choice_is_returned_as_given():
    result = ask(create_graph(FakeLocalModel({CASHIER: {"Maren.": 0.95}})), CASHIER, choices=["MAREN", "OTTO"])
    assert result["value"] == "MAREN"


@pytest.mark.parametrize("image_format", ["PDF", "TIFF"])
def test_only_the_relevant_page_reaches_the_model(image_format):
    page_texts = [f"Section {number}\nRoutine maintenance notes" for number in range(20)]
    page_texts[16] = "Section 16\nGate code: ZK-7731"
    recognizer, model = ScriptedRecognizer(*page_texts), FakeLocalModel({"gate": {"ZK-7731.": 0.95}})
    document = create_document(["white"] * 20, image_format)
    graph = create_graph(model, recognizer)
    for _ in range(2):
        result = graph.invoke({"images": [document], "question": "What is the gate code?"})
    assert result["value"] == "ZK-7731"
    assert (result["evidence"][0]["image"], result["evidence"][0]["page"]) == (0, 17)
    assert {image.page_index for prompt in model.prompts for image in get_prompt_images(prompt)} == {16}
    assert recognizer.call_count == 20


def test_text_layer_finds_the_page_but_only_recognized_text_is_quoted():
    next_line = ") Tj 0 -24 Td ("
    routine_notes = next_line.join(["Routine notes"] * 5)
    document = create_text_pdf([routine_notes, f"{routine_notes}{next_line}Gate code: HIDDEN", routine_notes])
    recognizer, model = ScriptedRecognizer(*["Gate code: ZK-7731"] * 3), FakeLocalModel({"gate": {"ZK-7731": 0.95}})
    result = create_graph(model, recognizer).invoke({"images": [document], "question": "What is the gate code?"})
    assert (result["evidence"][0]["page"], recognizer.call_count) == (2, 1)
    assert "HIDDEN" not in get_prompt_text(model.prompts[0])


@pytest.mark.parametrize("request_text", ["Summarize this document.", "Write a short poem about it."])
def test_whole_page_request_gets_every_tile_and_the_text(request_text):
    model = FakeLocalModel({request_text: {"A receipt.": 0.9}})
    assert ask(create_graph(model), request_text)["answer"] == "A receipt."
    [prompt] = model.prompts
    assert [image.edge for image in get_prompt_images(prompt)] == [2048]
    assert "Lantern | 4.25" in get_prompt_text(prompt)


def test_json_request_gets_the_text_in_its_prompt():
    model = FakeLocalModel({"Rope | 7.50": {'{"items": ["Rope"]}': 0.9}})
    result = ask(create_graph(model), "Which items were bought?", options={"json_schema": {"type": "object"}})
    assert result["value"] == {"items": ["Rope"]}


def test_remote_model_answers_with_the_text_as_evidence():
    context = GraphContext(planner=ConstantPlanner("Read(cashier)"), recognizer=ScriptedRecognizer(RECEIPT))
    result = ask(build_graph(Settings(model=FakeListChatModel(responses=["Maren"])), context=context), CASHIER)
    assert result["answer"] == "Maren"
    assert "Cashier: Maren" in result["rationale"]


@pytest.mark.parametrize(
    ("question", "program"),
    [
        ("Which color are the letters?", "Find(letters), Query(color)"),
        ("How many plates can you see?", "Find(plates), Count()"),
        ("Who is on the street?", "Find(street), Relate(person, on, subject), Query(name)"),
        ("Is there a dog?", "Find(scene), Describe()"),
        ("Describe the image.", "Find(scene), Describe()"),
    ],
)
def test_incidental_text_does_not_start_the_reading_route(question, program):
    result = ask(create_graph(FakeLocalModel({}), ScriptedRecognizer("METROLINK"), program), question)
    assert not any(item["step"].startswith("Read") for item in result["evidence"])


def test_supplied_rationale_replaces_what_was_read():
    model = FakeLocalModel({"It was Otto": {"Otto": 0.99}, CASHIER: {"Maren": 0.95}})
    graph = create_graph(model, checkpointer=InMemorySaver())
    ask(graph, CASHIER)
    assert graph.invoke(redo("It was Otto."), THREAD)["answer"] == "Otto"


def test_failed_recognizer_is_reported():
    class FailingRecognizer:
        def recognize(self, image):
            raise SetupError("no weights")

    result = ask(create_graph(FakeLocalModel({}), FailingRecognizer()), CASHIER)
    assert result["tool_errors"] == {"recognizer": "no weights"}


@pytest.mark.parametrize(("size", "expected_edge"), [((640, 480), 512), ((800, 557), 1024), ((2000, 5000), 2048)])
def test_direct_resolution_follows_the_image_size(size, expected_edge):
    model = FakeLocalModel({})
    create_graph(model, method="direct").invoke({"images": [Image.new("1", size)], "question": CASHIER})
    assert [image.edge for image in get_prompt_images(model.prompts[0])] == [expected_edge]
