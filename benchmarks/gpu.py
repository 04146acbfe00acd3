"""On a CUDA GPU, within eight minutes: the engine's tests, then its throughput beside stock transformers.

    python -m benchmarks.gpu

The timed model has Qwen3-VL-8B's shape and random weights, so nothing is downloaded. Its tokenizer has one token a
byte, so texts are about four times their real length. It needs 45 GB of GPU memory and 18 GB of disk.
`--device cpu --tiny --skip-tests` checks the script itself.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from benchmarks.stock import StockBaseline
from counterlens import Settings, build_graph
from counterlens.decoders.combiners import create_red_combiner
from counterlens.decoders.loading import load_engine
from tests.decoders.helpers import create_noise_image, create_request, generate_concurrently
from tests.tiny_models import save_qwen3_vl

RATIONALE_WEIGHT = 0.5
IMAGE_SIZE = 640, 480
DIRECT_ANSWER_TOKENS = 4  # random weights never end an answer, and a real brief one has about this many tokens
TEST_TIMEOUT_SECONDS = 210
TEST_PATHS = [f"tests/decoders/{name}" for name in ("attention", "engine", "models", "kernels/test_cuda.py")]
TEXT_CONFIG = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 262144,
}
VISION_CONFIG = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "out_hidden_size": 4096,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
_image_seeds = count()


def run_tests(device):
    """Return pytest's exit status."""
    # Without TF32, fp32 on the GPU can be held to the CPU's results.
    environment = {"COUNTERLENS_TEST_DEVICE": device, "NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "1"}
    workers = ["-n", str(min(8, os.cpu_count()))] if find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=log", *workers, *TEST_PATHS]
    try:
        return subprocess.run(command, env=os.environ | environment, timeout=TEST_TIMEOUT_SECONDS).returncode
    except subprocess.TimeoutExpired:
        print(f"the tests did not end within {TEST_TIMEOUT_SECONDS} seconds")
        return 1


def enlarge_model(model_directory, device):
    """Replace the tiny Qwen3-VL in `model_directory` with one of the 8B model's shape."""
    config = AutoConfig.from_pretrained(model_directory)
    config.text_config.update(TEXT_CONFIG)
    config.text_config.rope_parameters |= {"mrope_section": [24, 20, 20], "rope_theta": 5e6}
    config.vision_config.update(VISION_CONFIG)
    with torch.device(device):
        AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(model_directory)
    processor = AutoProcessor.from_pretrained(model_directory)
    processor.image_processor.size = {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}
    processor.save_pretrained(model_directory)


def create_streams():
    """Return the image prompt and the rationale prompt for a new image."""
    seed = next(_image_seeds)
    question = f"What is thing {seed} made of?"
    return (create_noise_image(seed, IMAGE_SIZE), question), (f"Context {seed}: It shines like metal.\n{question}",)


def time_call(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_decode_rate(generate, num_requests, max_tokens, num_rounds=3):
    """Return the median tokens a second after the first, by subtracting a run of `generate` that makes only that."""
    generate(max_tokens)  # compiles kernels and captures graphs
    durations = [time_call(generate, max_tokens) - time_call(generate, 1) for _ in range(num_rounds)]
    return num_requests * (max_tokens - 1) / median(durations)


def measure_stock(model_directory, options):
    baseline = StockBaseline(model_directory, options.device, "auto")
    # Otherwise guidance's text stream inherits the image stream's position offset, and fails.
    baseline.model.model.register_forward_pre_hook(lambda module, _: setattr(module, "rope_deltas", None))
    streams = create_streams()

    def generate(max_tokens):
        baseline.generate_with_guidance(*streams, RATIONALE_WEIGHT, max_tokens)

    rate = measure_decode_rate(generate, 1, options.max_tokens // 4, num_rounds=1)
    print(f"stock guidance, 1 request: {rate:.0f} tokens a second", flush=True)


def measure_red(engine, num_requests, max_tokens):
    all_streams = [create_streams() for _ in range(num_requests)]
    combiner = create_red_combiner(RATIONALE_WEIGHT)
    requests = {
        limit: [create_request(*streams, combiner=combiner, max_tokens=limit) for streams in all_streams]
        for limit in (1, max_tokens)
    }
    rate = measure_decode_rate(lambda limit: generate_concurrently(engine, requests[limit]), num_requests, max_tokens)
    engine.clear_caches()
    cold_rate = num_requests * max_tokens / time_call(generate_concurrently, engine, requests[max_tokens])
    print(f"RED, {num_requests} at once: {rate:.0f} tokens a second; {cold_rate:.0f} with new images", flush=True)


def measure_direct(graph, image_directory, num_images):
    def create_inputs():
        paths = [image_directory / f"{next(_image_seeds)}.jpg" for _ in range(num_images)]
        for path in paths:
            image = create_noise_image(int(path.stem), IMAGE_SIZE)
            Image.blend(image, Image.effect_noise(IMAGE_SIZE, 30).convert("RGB"), 0.3).save(path)
        return [{"images": [path], "question": "What is it made of?"} for path in paths]

    graph.batch(create_inputs())
    rate = num_images / time_call(graph.batch, create_inputs())
    print(f"direct through graph.batch: {rate:.1f} new images a second", flush=True)


def measure_counterlens(model_directory, options):
    settings = Settings(
        model=model_directory, device=options.device, compiled=True, method="direct", answer_tokens=DIRECT_ANSWER_TOKENS
    )
    engine = load_engine(model_directory, settings.precision, settings.device, settings.compiled)
    warmup_seconds = time_call(engine.generate, create_request(create_streams()[0], max_tokens=8))
    print(f"kernel {engine.kernel}, compiled={settings.compiled}; the first request takes {warmup_seconds:.1f} s")
    for num_requests in (1, 4 if options.tiny else 96):
        measure_red(engine, num_requests, options.max_tokens)
    measure_direct(build_graph(settings), Path(model_directory), 4 if options.tiny else 384)
    print(engine.get_stats())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    test_status = 0 if options.skip_tests else run_tests(options.device)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "with torch", torch.__version__)
    with tempfile.TemporaryDirectory() as model_directory:
        save_qwen3_vl(model_directory)
        if not options.tiny:
            enlarge_model(model_directory, options.device)
        measure_stock(model_directory, options)
        gc.collect()
        measure_counterlens(model_directory, options)
    sys.exit(test_status)


if __name__ == "__main__":
    main()
