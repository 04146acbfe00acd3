import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.agents.prompts import FewShotExample, PromptTemplates
from counterlens.agents.question_context import QuestionContext
from counterlens.agents.rationale_generator import SentenceBuffer
from counterlens.agents.rationale_validator import validate_rationale
from counterlens.decoders.types import CompletionOutput
from counterlens.errors import SetupError
from counterlens.programs.pairs import Example
from counterlens.programs.parser import parse_program
from counterlens.programs.scene_json import parse_scene_graph, scene_graph_to_json

SCENE = json.dumps(
    {
        "objects": [{"name": "cat", "attributes": ["black"]}, {"name": "dog", "attributes": ["brown", "small"]}],
        "relations": [{"subject": "cat", "relation": "on", "object": "sofa"}],
    }
)


def create_question(program, examples=()):
    return QuestionContext([], "What is on the sofa?", parse_program(program), examples)


def test_fenced_json_is_read():
    assert parse_scene_graph(f"Here it is:\n```json\n{SCENE}\n```") == parse_scene_graph(SCENE)
    assert [str(entity) for entity in parse_scene_graph(SCENE).entities] == ["black cat", "brown small dog", "sofa"]


def test_a_cut_off_word_is_never_kept_in_part():
    for length in range(len(SCENE)):
        graph = parse_scene_graph(SCENE[:length])
        words = {word for entity in graph.entities for word in (entity.name, *entity.attributes)}
        assert words <= {"cat", "dog", "sofa", "black", "brown", "small"}


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["objects", "name", "attributes", "relations"]), inner)
    ),
)


@given(st.integers(0, len(SCENE)), st.integers(0, 20), st.text('{}[]",:\\a1 ', max_size=4))
def test_a_damaged_scene_graph_is_checked_without_an_error(index, removed_length, inserted_text):
    result = validate_rationale(
        SCENE[:index] + inserted_text + SCENE[index + removed_length :],
        "scene-graph",
        create_question("Find(cat), Count()"),
    )
    assert bool(result.problem) != bool(result.answer)


@given(st.text() | JSON.map(json.dumps))
def test_any_text_becomes_valid_json(text):
    assert set(json.loads(scene_graph_to_json(parse_scene_graph(text)))) == {"objects", "relations"}


@pytest.mark.parametrize(
    ("rationale", "program", "problem", "answer"),
    [
        (SCENE, "Find(couch), Relate(animal, on, subject), Query(color)", "", "black"),
        (SCENE, "Find(bird), Query(color)", "nothing found", None),
        ("{}", "Find(cat), Exist()", "no objects", None),
        ("[" * 50_000, "Find(cat), Exist()", "no objects", None),
    ],
    ids=["passes", "lacks the thing", "empty", "looping"],
)
def test_the_checker_runs_the_program(rationale, program, problem, answer):
    result = validate_rationale(rationale, "scene-graph", create_question(program))
    assert problem in result.problem
    assert (bool(result.problem), result.answer) == (bool(problem), answer)


def test_a_prompt_can_be_replaced_and_braces_in_a_question_stay_text(tmp_path):
    (tmp_path / "mine.toml").write_text('brief = "Briefly: {question}"')
    assert PromptTemplates(tmp_path / "mine.toml").fill("brief", question="{x} {}") == "Briefly: {x} {}"


@pytest.mark.parametrize("text", ['breif = "x"', 'brief = "{question.__class__}"', "brief = ", 'brief = "{"'])
def test_a_faulty_prompts_file_is_refused(text, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(SetupError, match=r"mine\.toml"):
        PromptTemplates(tmp_path / "mine.toml")


@pytest.mark.parametrize(("rationale", "has_problem"), [("Two purple circles.", True), ("A cat on the sofa.", False)])
def test_an_object_that_only_an_example_has_fails_the_check(rationale, has_problem):
    program = parse_program("Find(sofa), Relate(circle, on, subject), Query(color)")
    example = FewShotExample(None, Example(image="0" * 64, question="Which?", program=program, answer="purple"))
    result = validate_rationale(rationale, "prose", create_question("Find(sofa), Exist()", [example]))
    assert bool(result.problem) == has_problem


@pytest.mark.parametrize(
    ("text", "cut_off", "expected"),
    [
        ("It costs 1.50. A cat sits. It is", True, "It costs 1.50. A cat sits."),
        ("A cat sits. It is black", False, "A cat sits. It is black"),
        ("A cat and a", True, "A cat and a"),
    ],
)
@given(st.integers(1, 6))
def test_a_cut_off_sentence_is_neither_streamed_nor_returned(text, cut_off, expected, piece_length):
    pieces = []
    buffer = SentenceBuffer(pieces.append)
    for start in range(0, len(text), piece_length):
        buffer(text[start : start + piece_length])
    assert buffer.finish(CompletionOutput(text, 9, cut_off)).text == "".join(pieces) == expected
