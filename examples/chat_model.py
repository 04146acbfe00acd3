"""Stream, follow up, and get structured output from the chat model. Usage: python examples/chat_model.py [MODEL]"""

import sys
from pathlib import Path
from typing import Literal

from langchain_core.messages import HumanMessage
from pydantic import BaseModel

from counterlens import ChatCounterlens, image_block


class Drink(BaseModel):
    kind: Literal["coffee", "tea", "water"]
    has_spoon: bool


chat = ChatCounterlens(model=sys.argv[1] if sys.argv[1:] else None, method="red", rationale_tokens=32, max_tokens=48)
message = HumanMessage([image_block(Path(__file__).with_name("coffee.jpg")), "What is in the cup?"])

block_type = None
answer = ""
for chunk in chat.stream([message]):
    for block in chunk.content_blocks:  # "reasoning" blocks, then "text" blocks
        if block["type"] != block_type:
            block_type = block["type"]
            print(f"\n{block_type}: ", end="")
        print(block[block_type], end="", flush=True)
    answer += chunk.text

print("\nfollow-up:", chat.invoke([message, ("ai", answer), "What colour is it?"]).text)
print("structured:", chat.with_structured_output(Drink).invoke([message]))
