"""Input over a stated limit is rejected before it is decoded, and large input within the limits is accepted."""

import io
import json
import subprocess
import sys

import pytest
from PIL import Image

from counterlens import Settings, build_graph

# The script has 100 MB of free address space, which none of its inputs would fit in once decoded.
MEMORY_LIMITED_SCRIPT = """
import json, resource, sys, psutil
from counterlens import CounterlensError, Settings, build_graph
from counterlens.programs.parser import parse_program
from counterlens.programs.schema import program_from_json

graph = build_graph(Settings(model="never loaded"))
oversized_image_path, oversized_file_path, photo = sys.argv[1:]
text = "word " * 10**6
steps = [{"function": "Find", "args": ["cat"]}] * 10**6
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 100 * 2**20] * 2)
for send_input in [
    lambda: graph.invoke({"images": [oversized_image_path], "question": "?"}),
    lambda: graph.invoke({"images": [oversized_file_path], "question": "?"}),
    lambda: graph.invoke({"images": [photo] * 10**5, "question": "?"}),
    lambda: graph.invoke({"images": [photo], "question": text}),
    lambda: graph.invoke({"images": [photo], "question": "?", "rationale": text}),
    lambda: graph.invoke({"question": "?", "history": [{"role": "user", "text": text}]}),
    lambda: program_from_json(steps),
    lambda: parse_program("Find(cat), " + "Filter(red), " * 40 + "Count()"),
]:
    try:
        send_input()
    except CounterlensError as error:
        print(json.dumps(str(error)))
"""
EXPECTED_MESSAGES = ["80 megapixels", "200 MB", "limit of 32", *["limit is 200000"] * 3, *["1 to 32 steps"] * 2]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_oversized_inputs_are_rejected_under_a_memory_limit(photo, tmp_path):
    oversized_image_path = tmp_path / "bomb.png"
    Image.new("1", (12_000, 12_000)).save(oversized_image_path)
    oversized_file_path = tmp_path / "huge.jpg"
    with oversized_file_path.open("wb") as file:
        file.truncate(5 * 2**30)
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, oversized_image_path, oversized_file_path, photo]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for expected_message, message in zip(EXPECTED_MESSAGES, map(json.loads, result.stdout.splitlines()), strict=True):
        assert expected_message in message


def test_50_megapixel_image_is_answered(tiny_smolvlm, photo):
    buffer = io.BytesIO()
    Image.open(photo).resize((8660, 5774), Image.Resampling.NEAREST).save(buffer, "JPEG")
    graph = build_graph(Settings(model=tiny_smolvlm, method="direct", answer_tokens=3))
    assert graph.invoke({"images": [buffer.getvalue()], "question": "What is it?"})["answer_tokens"] == 3
