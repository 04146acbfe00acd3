import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.integrations.logprobs import create_logprobs


def create_tokens(texts):
    return [{"text": text, "logprob": -1.0, "top_logprobs": []} for text in texts]


@pytest.mark.parametrize(
    ("answer", "texts", "start", "expected"),
    [
        ("A cat.", [" A", " cat", "."], 0, [("A", -1), (" cat", -1), (".", -1)]),
        ("A ca", ["A", " cat", "."], 0, [("A", -1), (" ca", -1)]),
        ("Yes", [], 0, [("Yes", math.log(0.5))]),
        ("Yes, one.", [",", " one", "."], 0, [("Yes", math.log(0.5)), (",", -1), (" one", -1), (".", -1)]),
        ("It is red", [" red"], 5, [(" red", -1)]),
    ],
    ids=["decoded", "stop string", "selected", "selected then decoded", "prefix"],
)
def test_tokens_have_their_own_logprobs_and_selected_text_has_the_confidence(answer, texts, start, expected):
    content = create_logprobs(answer, create_tokens(texts), 0.5, start)["content"]
    assert [(token["token"], token["logprob"]) for token in content] == expected


@given(st.text("ab ", max_size=8), st.lists(st.text("ab ", min_size=1, max_size=3), max_size=4), st.integers(0, 4))
def test_tokens_concatenate_to_the_content(answer, texts, start):
    content = create_logprobs(answer, create_tokens(texts), 0.0, start)["content"]
    assert "".join(token["token"] for token in content) == answer[start:]
    assert all(math.isfinite(token["logprob"]) for token in content)
