"""Decode throughput in tokens a second, against llama.cpp's Q8_0 with the same text model, threads and context.

    python -m benchmarks.tokens --llama-bench PROGRAM --gguf FILE

llama.cpp is on conda-forge. Create the file with its `convert_hf_to_gguf.py MODEL --outtype q8_0`.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from statistics import median

import torch

from counterlens.decoders.combiners import create_red_combiner, select_single_stream
from counterlens.decoders.loading import load_engine
from counterlens.decoders.messages import create_user_prompt
from counterlens.decoders.types import GenerationRequest, SamplingParams
from counterlens.images.loading import ImageInput

MAX_TOKENS = 48
NUM_ROUNDS = 5
IMAGE_PATH = Path(__file__).parents[1] / "examples" / "coffee.jpg"
QUESTION = "Describe this picture in great detail."
RATIONALE = "A cup of espresso with a spoon stands on a red saucer, on a wooden table."


def measure_decode_rate(engine, streams, combiner):
    """Return tokens a second from the first text delta to the last, which excludes prefill."""
    delta_times = []
    request = GenerationRequest(streams, combiner, SamplingParams(MAX_TOKENS))
    output = engine.generate(request, lambda _: delta_times.append(time.perf_counter()))
    return (len(output.tokens) - 1) / (time.perf_counter() - delta_times[0])


def measure_llama_cpp_rate(options, context_length):
    """Return llama.cpp's tokens a second, with or without flash attention, whichever is faster."""
    arguments = ["-t", torch.get_num_threads(), "-p", 0, "-n", MAX_TOKENS, "-d", context_length, "-fa", "0,1", "-r", 1]
    command = [options.llama_bench, "-m", options.gguf, "-o", "json", *map(str, arguments)]
    runs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return max(run["avg_ts"] for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    options = parser.parse_args()
    engine = load_engine(options.model, device="cpu")
    image_prompt = create_user_prompt(ImageInput.read(IMAGE_PATH), QUESTION)
    streams = image_prompt, create_user_prompt(f"Context: {RATIONALE}\n{QUESTION}")
    combiner = create_red_combiner(0.5)
    context_length = engine.generate(GenerationRequest(streams, combiner, SamplingParams(4))).prompt_tokens
    # The measurements are interleaved, so that drift in the machine's speed affects all three equally.
    rounds = [
        (
            measure_decode_rate(engine, (image_prompt,), select_single_stream),
            measure_decode_rate(engine, streams, combiner),
            measure_llama_cpp_rate(options, context_length),
        )
        for _ in range(NUM_ROUNDS)
    ]
    single_rate, red_rate, llama_cpp_rate = map(median, zip(*rounds, strict=True))
    print(f"tokens a second: one stream {single_rate:.1f}, RED {red_rate:.1f}, llama.cpp {llama_cpp_rate:.1f}")
    print(f"against llama.cpp: one stream {single_rate / llama_cpp_rate:.2f}x, RED {red_rate / llama_cpp_rate:.2f}x")


if __name__ == "__main__":
    main()
