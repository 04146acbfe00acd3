"""The tool, the retriever, the example selector and langgraph.json."""

import json
import pkgutil
import sys
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.prompts import (
    ChatPromptTemplate,
    FewShotChatMessagePromptTemplate,
    FewShotPromptTemplate,
    PromptTemplate,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from counterlens import (
    ChatCounterlens,
    GraphContext,
    PairExampleSelector,
    PairRetriever,
    Settings,
    build_graph,
    image_block,
    image_tool,
)
from counterlens.errors import InputError
from counterlens.images.loading import ImageInput
from counterlens.integrations.tools import MAX_LISTED_FILES
from counterlens.programs.pairs import Example, Pair
from counterlens.programs.schema import program_from_json
from counterlens.retrieval.store import PairStore
from tests.fake_detector import CIRCLE, ScriptedDetector
from tests.fake_local_model import FakeLocalModel

ROOT = Path(__file__).parents[2]
DEPLOYMENT = json.loads((ROOT / "langgraph.json").read_text())
QUESTION = "What colour is the circle?"
THREAD_CONFIG = {"configurable": {"thread_id": "1"}}


@pytest.fixture(scope="module")
def settings(tiny_smolvlm):
    return Settings(model=tiny_smolvlm, method="full", shots=2, rationale_tokens=4, answer_tokens=6)


@pytest.fixture(scope="module")
def expected(settings, photo):
    return build_graph(settings).invoke({"images": [photo], "question": QUESTION})


class ScriptedChatModel(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def test_agent_receives_tool_answers_and_errors(settings, photo, expected):
    tool_calls = [
        {"name": "ask_about_images", "id": name, "args": {"images": [name], "question": QUESTION}}
        for name in (photo.name, "../elsewhere.png")
    ]
    model = ScriptedChatModel(responses=[AIMessage("", tool_calls=tool_calls), AIMessage("Done.")])
    agent = create_agent(model, [image_tool(photo.parent, settings)], checkpointer=InMemorySaver())
    _, _, answer_message, error_message, _ = agent.invoke({"messages": ["Look."]}, THREAD_CONFIG)["messages"]
    assert (
        answer_message.text.startswith(expected["answer"])
        and answer_message.artifact["rationale"] == expected["rationale"]
    )
    assert error_message.status == "error" and "no such file" in error_message.text


def test_tool_message_has_confidence_and_evidence(photo):
    detector = ScriptedDetector({"ball": [(0.95, CIRCLE)]})
    context = GraphContext(Settings(model="fake", early_exit=False), model=FakeLocalModel({}), detector=detector)
    arguments = {"images": [photo.name], "question": "Is there a ball?"}
    message = image_tool(photo.parent, context=context).invoke({"type": "tool_call", "id": "1", "args": arguments})
    answer, confidence, *evidence = message.text.splitlines()
    assert answer.startswith("Yes") and confidence == f"Confidence: {message.artifact['confidence']:.2f}"
    location = f"({photo.name}, box [0.08, 0.23, 0.44, 0.78])"
    assert any(line.startswith("Evidence: ") and line.endswith(location) for line in evidence)


def test_tool_lists_image_files_in_pages(settings, photo, tmp_path):
    tool = image_tool(tmp_path, settings)
    assert tool.invoke({}) == "Image files: 0"
    (tmp_path / "trip").mkdir()
    names = [f"trip/{index:03}.jpg" for index in range(MAX_LISTED_FILES + 1)]
    for name in (*names, "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "outside.png").symlink_to(photo)
    header, *listed_names, footer = tool.invoke({"images": []}).splitlines()
    assert listed_names == names[:-1] and str(len(names)) in header and f"offset {MAX_LISTED_FILES}" in footer
    assert tool.invoke({"offset": MAX_LISTED_FILES}).splitlines()[1:] == names[-1:]


def test_chat_model_streams_inside_checkpointed_agent(settings, photo, expected):
    saver = InMemorySaver()
    agent = create_agent(ChatCounterlens(settings), checkpointer=saver)
    message = HumanMessage([image_block(photo), {"type": "text", "text": QUESTION}])
    chunks = [chunk for chunk, _ in agent.stream({"messages": [message]}, THREAD_CONFIG, stream_mode="messages")]
    assert "".join(chunk.text for chunk in chunks) == expected["answer"]
    assert agent.invoke({"messages": ["And the square?"]}, THREAD_CONFIG)["messages"][-1].response_metadata["rationale"]
    assert list(saver.storage["1"]) == [""]  # the inner graph saved nothing into the agent's thread


async def test_retriever_returns_same_pairs_as_graph(expected):
    documents = PairRetriever(k=2).invoke(QUESTION)
    assert [(document.id, document.metadata["score"]) for document in documents] == [
        (example["id"], example["score"]) for example in expected["examples"]
    ]
    example = documents[0].metadata["counterfactual"]
    assert example["question"] in documents[0].page_content and ImageInput.read(example["image"]).decode()
    assert len(PairRetriever().invoke(QUESTION, k=5)) == 5
    assert len(await PairRetriever().ainvoke(QUESTION, k=3)) == 3


@pytest.fixture
def store_with_braces(tmp_path, photo):
    image = ImageInput.read(photo)
    steps = [
        {"function": "Find", "args": ["sign"], "inputs": []},
        {"function": "Query", "args": ["color"], "inputs": [0]},
    ]
    example = Example(image=image.digest, question="Which {x} sign?", program=program_from_json(steps), answer="{}")
    PairStore(tmp_path / "store", create=True).add([Pair(original=example)], [image])
    return tmp_path / "store"


def test_example_selector_escapes_braces(store_with_braces):
    prompt = FewShotPromptTemplate(
        example_selector=PairExampleSelector(store=store_with_braces, escape_braces=True),
        example_prompt=PromptTemplate.from_template("{question} {answer}"),
        suffix="{question}",
        input_variables=["question"],
    )
    assert prompt.format(question=QUESTION) == f"Which {{x}} sign? {{}}\n\n{QUESTION}"


def test_example_selector_adds_images_to_chat_prompt(store_with_braces, settings, photo):
    content = [{"type": "image_url", "image_url": "{image}"}, {"type": "text", "text": "{question}"}]
    selector = PairExampleSelector(store=store_with_braces)
    examples = FewShotChatMessagePromptTemplate(
        example_selector=selector,
        example_prompt=ChatPromptTemplate([("human", content), ("ai", "{answer}")]),
        input_variables=["question"],
    )
    question_message, answer_message = examples.format_messages(question=QUESTION)
    assert (question_message.text, answer_message.text) == ("Which {x} sign?", "{}")
    assert question_message.content_blocks[0]["base64"] == image_block(photo)["base64"]
    assert selector.select_examples({"question": QUESTION, "images": [photo]}) == []


@pytest.fixture
def load_deployment(settings, monkeypatch):
    def load_graphs():
        monkeypatch.setenv("COUNTERLENS_SETTINGS", settings.model_dump_json())
        monkeypatch.delitem(sys.modules, "counterlens.graph.deployment", raising=False)
        return map(pkgutil.resolve_name, DEPLOYMENT["graphs"].values())

    return load_graphs


def test_langgraph_json_names_the_projects_python_version():
    assert DEPLOYMENT["python_version"] == (ROOT / ".python-version").read_text().strip()


def test_deployment_reads_no_path_that_a_client_names(load_deployment, photo):
    questions, chat = load_deployment()
    questions = questions.copy({"checkpointer": InMemorySaver()})  # as LangGraph's server does
    questions.invoke({"images": [photo.read_bytes()], "question": QUESTION}, THREAD_CONFIG)
    for graph_input in (
        Command(update={"images": [str(photo)]}, goto="answer"),
        {"images": [str(photo)], "question": QUESTION},
        {"history": [{"role": "user", "text": "Look.", "images": [str(photo)]}], "question": QUESTION},
    ):
        with pytest.raises(InputError, match="not read from paths"):
            questions.invoke(graph_input, THREAD_CONFIG)
    with pytest.raises(InputError, match="not read from paths"):
        chat.invoke({"messages": [HumanMessage([{"type": "image", "url": str(photo)}])]})


def test_deployment_reads_its_image_directory(load_deployment, photo, expected, monkeypatch):
    monkeypatch.setenv("COUNTERLENS_IMAGE_FOLDER", str(photo.parent))
    questions, _ = load_deployment()
    assert questions.invoke({"images": [photo.name], "question": QUESTION})["answer"] == expected["answer"]


async def test_langgraph_json_graphs_answer_questions(load_deployment, photo, expected):
    questions, chat = load_deployment()
    assert "question" in questions.get_input_jsonschema()["required"]
    data_url = "data:{mime_type};base64,{base64}".format(**image_block(photo))
    assert (await questions.ainvoke({"images": [data_url], "question": QUESTION}))["answer"] == expected["answer"]
    message = HumanMessage([image_block(photo), {"type": "text", "text": QUESTION}])
    assert (await chat.ainvoke({"messages": [message]}))["messages"][-1].text == expected["answer"]
