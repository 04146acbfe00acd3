"""An agent whose model is the chat model. Usage: python examples/tool_calling.py [MODEL]"""

import sys

from langchain.agents import create_agent

from counterlens import ChatCounterlens


def get_price(drink: str) -> str:
    """Look up the price of a drink."""
    return f"One {drink} costs 2.40 euros."


agent = create_agent(ChatCounterlens(model=sys.argv[1] if sys.argv[1:] else None, max_tokens=48), [get_price])
for message in agent.invoke({"messages": ["What is the price of an espresso?"]})["messages"]:
    message.pretty_print()
