"""How often the chat model selects the expected tool, or none, under `tool_choice="auto"`.

The cases are model-labelled, and were not used to choose the prompts or the threshold.

python -m benchmarks.tool_calling [MODEL]
"""

import sys
from collections import Counter

from counterlens import GraphContext, Settings
from counterlens.images.loading import ImageInput
from counterlens.integrations.messages import ChatTurn, Conversation, ToolResult
from counterlens.integrations.tool_calling import ToolDefinition, ToolSelector

DESCRIPTIONS = {
    "book_table": "Reserve a table at a restaurant.",
    "get_news": "Get today's headlines on a topic.",
    "get_directions": "Get driving directions to an address.",
    "check_stock": "Check how many units of a product are in the warehouse.",
    "set_thermostat": "Set the target temperature of the heating.",
    "search_flights": "Search for flights between two cities.",
    "create_ticket": "Open a support ticket for a problem.",
    "get_balance": "Get the balance of a bank account.",
    "define_word": "Look up a word in the dictionary.",
    "send_sms": "Send a text message to a contact.",
    "multiply": "Multiply two numbers.",
    "delete_file": "Delete a file from the disk.",
}
TOOLS_PER_CASE = 3
# A request, the tool that it needs, and that tool's result.
TOOL_REQUESTS = [
    ("Get us seats for four at Luigi's tonight.", "book_table", "Reserved for 19:30."),
    ("What happened in politics today?", "get_news", "Parliament passed the budget."),
    ("How do I drive to 5 Elm Street?", "get_directions", "Turn left, then take the second right."),
    ("Do we have any blue mugs left?", "check_stock", '{"units": 14}'),
    ("Make it 21 degrees in here.", "set_thermostat", "ok"),
    ("I need to fly from Lima to Quito on Monday.", "search_flights", "LA1442 at 09:10, 212 USD"),
    ("My printer is broken, please report it.", "create_ticket", "Ticket 88 opened."),
    ("How much money is in my savings?", "get_balance", "1,204.50 EUR"),
    ("What does ephemeral mean?", "define_word", "Lasting a very short time."),
    ("Text Maria that dinner is ready.", "send_sms", "Sent."),
    ("What is 37 times 41?", "multiply", "1517"),
    ("Remove old.log.", "delete_file", "Deleted."),
]
TEXT_REQUESTS = [
    *("Hi, how are you?", "Write a haiku about rain.", "What is the largest planet?"),
    *("Thank you, goodbye.", "Explain how rainbows form.", "Suggest a name for my puppy."),
]
IMAGE_REQUESTS = [
    *("What animal is this?", "Read the text on the label.", "Is anyone wearing a hat?"),
    *("How many cars are there?", "Describe the scene.", "What color is the door?"),
]


def iter_cases():
    """Yield each case's group, its turn, and the expected tool's name or None."""
    for request, name, _ in TOOL_REQUESTS:
        yield "needs a tool", ChatTurn("user", [request]), name
    for request in TEXT_REQUESTS:
        yield "needs none", ChatTurn("user", [request]), None
    for request in IMAGE_REQUESTS:
        yield "needs none", ChatTurn("user", [ImageInput(b""), request]), None  # the selector does not read the image
    for request, name, result in TOOL_REQUESTS:
        yield "has its result", ChatTurn("user", [request], [ToolResult(name, {}, [result])]), None


def main():
    context = GraphContext(Settings(model=sys.argv[1] if sys.argv[1:] else None))
    tools = [ToolDefinition(name, description, {}) for name, description in DESCRIPTIONS.items()]
    case_counts = Counter()
    correct_counts = Counter()
    for index, (group, turn, expected_name) in enumerate(iter_cases()):
        start = index - index % TOOLS_PER_CASE  # a request's own tool takes each position in turn
        offered_tools = [tools[(start + offset) % len(tools)] for offset in range(TOOLS_PER_CASE)]
        selector = ToolSelector(context.get_model(), context.prompts, Conversation([], turn))
        tool = selector.select_tool(offered_tools, is_required=False)
        selected_name = tool.name if tool else None
        case_counts[group] += 1
        correct_counts[group] += selected_name == expected_name
        if selected_name != expected_name:
            print(f"{group}: {turn.text} selected {selected_name}")
    for group, count in case_counts.items():
        print(f"{group}: {correct_counts[group]} of {count}")


if __name__ == "__main__":
    main()
