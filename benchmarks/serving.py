"""Sixteen clients against `counterlens serve`, serially and then concurrently.

    python -m benchmarks.serving QUESTIONS --images DIR [--image-count N] [--question TEXT] [options of serve]

Each run gets a new server, so that neither has cache hits from the other.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from openai import OpenAI

from counterlens import image_block
from counterlens.datasets.questions import read_questions

NUM_CLIENTS = 16


def load_requests(options):
    """Return `NUM_CLIENTS` message lists, divided equally among the first images that have enough questions."""
    questions_by_image = defaultdict(list)
    for row in read_questions(options.questions, options.images):
        questions_by_image[row.images[0]].append(options.question or row.question)
    questions_per_image = NUM_CLIENTS // options.image_count
    requests = []
    for image_path, questions in questions_by_image.items():
        if len(questions) >= questions_per_image and Path(image_path).exists():
            requests += [create_messages(image_path, question) for question in questions[:questions_per_image]]
        if len(requests) == NUM_CLIENTS:
            return requests
    sys.exit(f"{options.questions}: fewer than {options.image_count} images have {questions_per_image} questions each")


def create_messages(image_path, question):
    url = "data:{mime_type};base64,{base64}".format(**image_block(image_path))
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


@contextmanager
def start_server(server_arguments):
    """Run the server, and yield a client for it."""
    command = [sys.executable, "-m", "counterlens", "serve", "--port", "0", *server_arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if line.startswith("serving at"):
                    yield OpenAI(base_url=line.split()[-1], api_key="none", max_retries=0)
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the server did not start")
        finally:
            process.terminate()


def time_requests(requests, concurrency, server_arguments):
    """Return the elapsed seconds and the responses."""
    with start_server(server_arguments) as client, ThreadPoolExecutor(concurrency) as pool:

        def send_request(messages):
            return client.chat.completions.create(model="counterlens", messages=messages)

        start_time = time.perf_counter()
        responses = list(pool.map(send_request, requests))
        return time.perf_counter() - start_time, responses


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--image-count", type=int, choices=[1, 2, 4, 8, 16], default=16)
    parser.add_argument("--question", help="replaces every question in the file")
    options, server_arguments = parser.parse_known_args()
    requests = load_requests(options)
    serial_seconds, serial_responses = time_requests(requests, 1, server_arguments)
    concurrent_seconds, concurrent_responses = time_requests(requests, NUM_CLIENTS, server_arguments)
    response_pairs = zip(serial_responses, concurrent_responses, strict=True)
    metrics = {
        "serial_seconds": round(serial_seconds, 1),
        "concurrent_seconds": round(concurrent_seconds, 1),
        "speedup": round(serial_seconds / concurrent_seconds, 2),
        "equal_responses": sum(serial.choices == concurrent.choices for serial, concurrent in response_pairs),
        "tokens_per_response": sum(response.usage.completion_tokens for response in serial_responses) / NUM_CLIENTS,
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
