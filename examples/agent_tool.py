"""The graph as an agent's tool, called as an agent would call it. Usage: python examples/agent_tool.py [MODEL]"""

import sys
from pathlib import Path

from counterlens import Settings, image_tool

tool = image_tool(Path(__file__).parent, Settings(model=sys.argv[1] if sys.argv[1:] else None, brief=True))
# With a tool-calling model: langchain.agents.create_agent("provider:name", tools=[look])

print("listing:", tool.invoke({}))
print("answer:", tool.invoke({"images": ["coffee.jpg"], "question": "What is the table made of?"}))
print("outside the directory:", tool.invoke({"images": ["../README.md"], "question": "What does it say?"}))
