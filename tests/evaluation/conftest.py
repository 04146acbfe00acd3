import json

import pytest

COLORS = "red", "blue", "green", "pink"
NOUNS = "circle", "square", "dog", "car", "hat", "cup"


@pytest.fixture
def gold_path(tmp_path, photo):
    """A file of 25 yes/no questions about `photo`, one of which holds HTML."""
    phrases = ["<b>cat</b>", *(f"{color} {noun}" for color in COLORS for noun in NOUNS)]
    rows = [
        {"id": index, "image": str(photo), "question": f"Is there a {phrase}?", "answer": "yes" if index % 2 else "no"}
        for index, phrase in enumerate(phrases)
    ]
    path = tmp_path / "gold.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
