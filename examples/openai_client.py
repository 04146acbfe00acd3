"""Ask a running `counterlens serve` with OpenAI's client. Usage: python examples/openai_client.py [URL]"""

import os
import sys
from pathlib import Path

from openai import OpenAI

from counterlens import image_block

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("COUNTERLENS_API_KEY", "none"))

image_url = "data:{mime_type};base64,{base64}".format(**image_block(Path(__file__).with_name("coffee.jpg")))
content = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": "What is in the cup?"}]
response = client.chat.completions.create(model="counterlens-red", messages=[{"role": "user", "content": content}])
print("rationale:", response.choices[0].message.reasoning_content)
print("answer:", response.choices[0].message.content)
