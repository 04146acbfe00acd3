"""Tool calling in the chat model, and in agents over it."""

import json
from typing import Literal

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from pydantic import BaseModel

from counterlens import ChatCounterlens, image_block
from counterlens.decoders.messages import get_prompt_images
from counterlens.errors import InputError
from counterlens.integrations.tool_calling import MAX_CALLS_PER_TOOL
from tests.scripted_model import ScriptedModel, create_scripted_chat, get_prompt_text

QUESTION = "What is the weather in Oslo?"
OSLO = '{"city": "Oslo"}'


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is snowing in {city}."


@tool
def set_lamp(color: Literal["red", "blue"], is_on: bool) -> str:
    """Set the lamp."""
    return "Done."


@tool
def get_time() -> str:
    """Get the time."""
    return "Noon."


class Forecast(BaseModel):
    """The forecast for the user."""

    sky: Literal["snow", "sun"]


def run_agent(chat, **kwargs):
    return create_agent(chat, [get_weather, set_lamp], **kwargs).invoke({"messages": [QUESTION]})


@pytest.mark.parametrize(("bound_tool", "expected_keys"), [(set_lamp, {"color", "is_on"}), (get_time, set())])
def test_arguments_follow_schema_with_random_weights(tiny_smolvlm, bound_tool, expected_keys):
    chat = ChatCounterlens(model=tiny_smolvlm, method="direct", max_tokens=60).bind_tools(
        [bound_tool], tool_choice="any"
    )
    chunks = list(chat.stream(QUESTION))
    for response in (chat.invoke(QUESTION), sum(chunks[1:], chunks[0])):
        [tool_call] = response.tool_calls
        assert bound_tool.invoke(tool_call).status == "success" and set(tool_call["args"]) == expected_keys
        assert (response.text, response.response_metadata["finish_reason"]) == ("", "tool_calls")


def test_truncated_arguments_raise_instead_of_being_returned(tiny_smolvlm):
    with pytest.raises(InputError, match="set_lamp were cut off; raise max_tokens"):
        ChatCounterlens(model=tiny_smolvlm, method="direct", max_tokens=3).bind_tools(
            [set_lamp], tool_choice="any"
        ).invoke(QUESTION)


@pytest.mark.parametrize(
    ("tool_choice", "selection", "probability", "expected_names"),
    [
        (None, "get_weather", 0.9, ["get_weather"]),
        ("auto", "get_weather", 0.5, []),
        ("auto", "reply", 0.9, []),
        ("none", "get_weather", 0.9, []),
        ("any", "set_lamp", 0.55, ["set_lamp"]),
        ("required", "get_weather", 0.55, ["get_weather"]),
        ("set_lamp", "get_weather", 0.9, ["set_lamp"]),
        ({"type": "function", "function": {"name": "set_lamp"}}, "get_weather", 0.9, ["set_lamp"]),
    ],
)
def test_tool_choice_decides_whether_a_tool_is_called(tool_choice, selection, probability, expected_names):
    chat = create_scripted_chat(ScriptedModel(OSLO, selections=[selection], probability=probability))
    response = chat.bind_tools([get_weather, set_lamp], tool_choice=tool_choice).invoke(QUESTION)
    assert [tool_call["name"] for tool_call in response.tool_calls] == expected_names


@pytest.mark.parametrize(
    ("tools", "tool_choice", "error_pattern"),
    [([get_time], "get_date", "get_date, which is not in tools"), ([], "any", "no function"), ([get_time], 3, "auto")],
)
def test_invalid_tool_choice_is_refused_when_bound(tools, tool_choice, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        create_scripted_chat(ScriptedModel()).bind_tools(tools, tool_choice=tool_choice)


def test_tool_is_selected_among_more_tools_than_letters():
    tools = [{"name": f"tool_{index}", "description": "", "parameters": {}} for index in range(60)]
    model = ScriptedModel("{}", selections=["tool_41:"] * 4)
    [tool_call] = create_scripted_chat(model).bind_tools(tools).invoke(QUESTION).tool_calls
    assert tool_call["name"] == "tool_41"


def test_preference_for_a_letter_does_not_cause_a_call():
    class BiasedModel(ScriptedModel):
        def score_candidates(self, requests, first_token_only=False):
            return [[0.0, -3.0, -3.0] for _ in requests]

    response = create_scripted_chat(BiasedModel("Hello.")).bind_tools([get_weather, set_lamp]).invoke("Hi")
    assert (response.text, response.tool_calls) == ("Hello.", [])


def test_agent_answers_from_tool_result():
    model = ScriptedModel(OSLO, "Snow.", selections=["get_weather"])
    _, call, result, answer = run_agent(create_scripted_chat(model))["messages"]
    assert call.tool_calls[0]["args"] == {"city": "Oslo"} and result.tool_call_id == call.tool_calls[0]["id"]
    answer_prompt = get_prompt_text(model.requests[-1][0])
    assert answer.text == "Snow." and result.text in answer_prompt and answer_prompt.endswith(QUESTION)
    assert result.text in model.selection_prompts[-1]


@pytest.mark.parametrize("response_format", [Forecast, ToolStrategy(Forecast)], ids=["provider", "tool"])
def test_agent_returns_structured_response_after_tool_call(response_format):
    model = ScriptedModel(OSLO, '{"sky": "snow"}', selections=["get_weather", "Forecast"])
    result = run_agent(create_scripted_chat(model), response_format=response_format)
    assert result["structured_response"] == Forecast(sky="snow")
    assert model.requests[-1][1].schema["properties"]["sky"]["enum"] == ["snow", "sun"]


def test_agent_does_not_repeat_a_call():
    model = ScriptedModel(OSLO, OSLO, "Snow.", selections=["get_weather"] * 9)
    assert [message.type for message in run_agent(create_scripted_chat(model))["messages"]] == [
        *("human", "ai", "tool", "ai")
    ]


def test_agent_loop_ends_when_arguments_keep_changing():
    model = ScriptedModel(*(json.dumps({"city": str(index)}) for index in range(99)), selections=["get_weather"] * 99)
    messages = run_agent(create_scripted_chat(model))["messages"]
    assert sum(message.type == "tool" for message in messages) == MAX_CALLS_PER_TOOL


def test_tool_results_and_their_images_stay_with_their_question(photo):
    model = ScriptedModel("Red.")
    create_scripted_chat(model).invoke(
        [
            HumanMessage("Take a photo."),
            AIMessage("", tool_calls=[{"name": "camera", "args": {"zoom": 2}, "id": "1"}]),
            ToolMessage([{"type": "text", "text": "Taken."}, image_block(photo)], tool_call_id="1"),
            AIMessage("Here it is."),
            HumanMessage("Which color?"),
        ]
    )
    [(prompt, _)] = model.requests
    assert [message.role for message in prompt] == ["user", "assistant", "user"]
    assert 'camera({"zoom": 2}) returned: Taken.' in get_prompt_text(prompt[:1])
    assert len(get_prompt_images(prompt[:1])) == len(get_prompt_images(prompt)) == 1


def test_remote_model_calls_tools():
    chat = ChatCounterlens(model=FakeListChatModel(responses=['{"letter": "B"}', OSLO]), method="direct")
    [tool_call] = chat.bind_tools([set_lamp, get_weather]).invoke(QUESTION).tool_calls
    assert (tool_call["name"], tool_call["args"]) == ("get_weather", {"city": "Oslo"})
