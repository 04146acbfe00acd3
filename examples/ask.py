"""Ask the graph one question. Usage: python examples/ask.py [MODEL]"""

import sys
from pathlib import Path

from counterlens import Settings, build_graph

image_path = Path(__file__).with_name("coffee.jpg")
graph = build_graph(
    Settings(model=sys.argv[1] if sys.argv[1:] else None, method="red", rationale_tokens=32, brief=True)
)

result = graph.invoke({"images": [image_path], "question": "What is on the saucer, next to the cup?"})
print("rationale:", result["rationale"])
print("answer:", result["answer"])
