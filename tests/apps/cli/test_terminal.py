"""The trace that `run` prints."""

from counterlens.apps.cli.terminal import TracePrinter, console


def create_evidence(step, text, **fields):
    return {"step": step, "text": text, "probability": 0.9, "image": 0, "box": [0, 0, 1, 1]} | fields


def test_trace_shows_each_finding_once_and_then_the_value_and_the_notes():
    evidence = [
        create_evidence("Find(cups)", "Looked for cups.", page=2),
        *[create_evidence("Count()", "There are 2 cups.")] * 2,
    ]
    answer = {"answer": "There are 3 cups.", "value": 3, "confidence": 0.6, "notes": ["a \x1bnote"]}
    printer = TracePrinter()
    with console.capture() as capture:
        printer.handle_event("updates", {"execute": {"evidence": evidence, "seconds": {"execute": 1}}})
        printer.handle_event("custom", {"node": "rationalise", "text": "Looked for cups.\nThere are 2 cups."})
        printer.handle_event("updates", {"answer": answer | {"seconds": {"answer": 2}}})
    assert capture.get().splitlines() == [
        "execute      Find(cups)",
        "               Looked for cups.  [p=0.90, page 2]",
        "             Count()",
        "               There are 2 cups.  [2 boxes]  (1.00 s)",
        "answer       There are 3 cups.  (confidence 0.60, 2.00 s)",
        "value        3",
        "             a note",
    ]
