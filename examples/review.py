"""Pause for a person to edit the rationale, then resume. Usage: python examples/review.py [MODEL]"""

import sys
from pathlib import Path

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from counterlens import Settings, build_graph, redo

model = sys.argv[1] if sys.argv[1:] else None
config = {"configurable": {"thread_id": "demo"}}
settings = Settings(model=model, method="red", review=True, rationale_weight=2, rationale_tokens=32, brief=True)
graph = build_graph(settings, InMemorySaver())

image_path = Path(__file__).with_name("coffee.jpg")
interrupted_state = graph.invoke({"images": [image_path], "question": "What is in the cup?"}, config)
print("the model's rationale:", interrupted_state["rationale"])

edited_rationale = "The cup holds caramel."
print("answer after the edit:", graph.invoke(Command(resume=edited_rationale), config)["answer"])
print("answer at lambda 0:", graph.invoke(redo(rationale_weight=0), config)["answer"])
