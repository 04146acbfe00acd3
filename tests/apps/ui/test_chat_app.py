"""The chat page's HTTP routes: access control, limits and privacy."""

import json
import tempfile

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from counterlens import GraphContext, Settings
from counterlens.apps.server.middleware import MAX_BODY_BYTES
from counterlens.apps.ui.chat_app import build_chat_app
from counterlens.apps.ui.conversation import MAX_PENDING_RUNS, MAX_TURNS
from counterlens.graph.graph_cache import GraphCache
from tests.apps.ui.helpers import RATIONALE_TOKENS, TwoColorModel
from tests.serving import encode_image

CONVERSATION_URL = f"/conversations/{'a' * 32}"


@pytest.fixture
def model():
    return TwoColorModel()


@pytest.fixture
def graph_cache(model):
    settings = Settings(method="red", rationale_tokens=RATIONALE_TOKENS)
    return GraphCache(settings, context=GraphContext(settings, model=model))


@pytest.fixture
def client(graph_cache):
    with TestClient(build_chat_app(graph_cache), base_url="http://localhost") as client:
        yield client


def upload_file(client, data):
    return client.put(f"{CONVERSATION_URL}/uploads", params={"name": "photo.png"}, content=data).json()["digest"]


def post_question(client, uploads=(), **fields):
    body = {"question": "What color is it?", "uploads": list(uploads), "method": "red"} | fields
    return client.post(f"{CONVERSATION_URL}/turns", json=body)


def wait_for_last_update(client, conversation_url=CONVERSATION_URL):
    lines = client.get(f"{conversation_url}/events").text.splitlines()
    return json.loads([line for line in lines if line.startswith("data:")][-1].removeprefix("data:"))


def test_without_a_key_only_localhost_is_answered(client):
    assert client.get("/").status_code == 200
    assert client.get("/", headers={"Host": "example.org"}).status_code == 403
    assert client.get(f"{CONVERSATION_URL}/events", headers={"Origin": "https://example.org"}).status_code == 403


@pytest.mark.parametrize("path", ["/", "/static/chat.js", f"{CONVERSATION_URL}/events"])
def test_with_a_key_every_route_needs_it_as_the_password(graph_cache, path):
    client = TestClient(build_chat_app(graph_cache, api_key="open: sésame"))
    assert client.get(path).status_code == 401
    assert client.get(path, auth=("me", "open")).status_code == 401
    assert client.get(path, headers={"Authorization": "Basic not base64"}).status_code == 401
    assert client.get(path, auth=("me", "open: sésame")).status_code == 200


def test_nothing_of_a_request_is_written_to_disk(client, model, tmp_path, monkeypatch):
    monkeypatch.setenv("COUNTERLENS_CACHE", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    noise = np.random.default_rng(0).integers(0, 256, (700, 700, 3), dtype=np.uint8)  # Over Starlette's spool size.
    turn_id = post_question(client, [upload_file(client, encode_image(Image.fromarray(noise), "PNG"))]).json()["id"]
    wait_for_last_update(client)
    client.post(f"{CONVERSATION_URL}/turns/{turn_id}/redo", json={"rationale": "It is green."}).raise_for_status()
    wait_for_last_update(client)
    saved_page = client.get(f"{CONVERSATION_URL}/turns/{turn_id}/answer.html")
    assert "green." in saved_page.text and model.last_images[0].size == (700, 700)
    assert saved_page.headers["cache-control"] == "no-store"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_deleted_or_foreign_conversation_gives_no_access_to_a_turn(client, photo):
    digest = upload_file(client, photo.read_bytes())
    turn_path = f"/turns/{post_question(client, [digest]).json()['id']}/evidence.png"
    wait_for_last_update(client)
    assert client.get(CONVERSATION_URL + turn_path).status_code == 200
    assert client.get(f"/conversations/{'b' * 32}{turn_path}").status_code == 404
    client.delete(CONVERSATION_URL)
    assert client.get(CONVERSATION_URL + turn_path).status_code == 404
    assert post_question(client, [digest]).status_code == 410


def test_invalid_requests_are_refused_before_the_model_runs(client, model, photo):
    digest = upload_file(client, photo.read_bytes())
    assert post_question(client, [str(photo)]).status_code == 410, "a path is not an upload"
    for fields, expected_message in [
        ({"method": "autocot"}, "method must be one of"),
        ({"rationale_kind": "poem"}, "rationale_kind"),
        ({"model": "other"}, "model"),
        ({"uploads": [digest] * 33}, "limit of 32"),
    ]:
        response = post_question(client, **{"uploads": [digest]} | fields)
        assert response.status_code == 400 and expected_message in response.json()["detail"]
    assert client.post(f"{CONVERSATION_URL}/turns", data={"question": "A form?"}).status_code == 415
    oversized = {"Content-Length": str(MAX_BODY_BYTES + 1)}
    assert client.put(f"{CONVERSATION_URL}/uploads?name=a", content=b"", headers=oversized).status_code == 413
    assert model.answer_streams == []


def test_pending_runs_and_kept_turns_are_bounded(client, model, photo):
    digest = upload_file(client, photo.read_bytes())
    model.can_finish.clear()
    status_codes = [post_question(client, [digest], method="direct").status_code for _ in range(MAX_PENDING_RUNS + 1)]
    assert status_codes == [200] * MAX_PENDING_RUNS + [400]
    model.can_finish.set()
    first_turn_id = wait_for_last_update(client)["turnIds"][0]
    for _ in range(MAX_TURNS + 1 - MAX_PENDING_RUNS):
        post_question(client, method="direct").raise_for_status()
        turn_ids = wait_for_last_update(client)["turnIds"]
    assert len(turn_ids) == MAX_TURNS and first_turn_id not in turn_ids
