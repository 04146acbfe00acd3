"""`red` against stock transformers, with the same model, image tiles, prompts and token limits. Loading is excluded.

    python -m benchmarks.speed QUESTIONS --images DIR [--image-count 8] [--edge 2048] [--avx2]

Stock is timed both on one question at a time and with its own batching, of the questions about one image. Each side
runs in its own process, so that its peak memory is its own.
"""

import argparse
import os
import resource
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

import torch
from PIL import Image

from benchmarks.stock import StockBaseline
from counterlens import Settings, build_graph
from counterlens.agents.prompts import PromptTemplates
from counterlens.datasets.questions import read_questions
from counterlens.decoders.loading import load_engine

RATIONALE_WEIGHT = 0.5
ANSWER_TOKENS = 16
AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
}


def load_workload(options):
    """Return an image for the warm-up, and pairs of an image and its questions."""
    questions_by_image = defaultdict(list)
    for row in read_questions(options.questions, options.images):
        questions_by_image[row.images[0]].append(row.question)
    groups = [
        (image_path, questions[: options.questions_per_image])
        for image_path, questions in sorted(questions_by_image.items())
        if len(questions) >= options.questions_per_image
    ]
    return groups[0][0], groups[1 : options.image_count + 1]


def time_call(options, function, *arguments):
    """Return the result of `function` and its duration in seconds."""
    get_time = time.process_time if options.cpu_time else time.perf_counter
    start_time = get_time()
    return function(*arguments), get_time() - start_time


def get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure_counterlens(options):
    if options.avx2:
        torch.cpu.get_capabilities = lambda: {"avx2": True}
    settings = Settings(
        model=options.model,
        device="cpu",
        method="red",
        brief=True,
        image_edge=options.edge,
        rationale_tokens=options.rationale_tokens,
        rationale_weight=RATIONALE_WEIGHT,
        answer_tokens=ANSWER_TOKENS,
    )
    graph = build_graph(settings)
    warmup_image_path, groups = load_workload(options)
    graph.invoke({"images": [warmup_image_path], "question": "What is it?"})
    inputs = [{"images": [path], "question": question} for path, questions in groups for question in questions]
    single_seconds = [time_call(options, graph.invoke, item)[1] for item in inputs[:: options.questions_per_image]]
    engine = load_engine(options.model, device="cpu")
    engine.clear_caches()
    results, batch_seconds = time_call(options, graph.batch, inputs)
    return {
        "single": mean(single_seconds),
        "serial": batch_seconds / len(results),
        "batched": batch_seconds / len(results),
        "rationale_tokens": mean(result["rationale_tokens"] for result in results),
        "answers": [result["answer"] for result in results],
        "gigabytes": get_peak_gigabytes(),
        "kernel": engine.kernel,
    }


def measure_stock(options):
    baseline = StockBaseline(options.model, size={"longest_edge": options.edge})
    templates = PromptTemplates()
    rationale_lengths = []

    def answer_with_red(image_path, questions):
        image = Image.open(image_path).convert("RGB")
        rationale_requests = [(image, templates.fill("prose", question=question)) for question in questions]
        rationales = baseline.generate(*rationale_requests, max_tokens=options.rationale_tokens)
        image_prompts, rationale_prompts = [], []
        for question, token_ids in zip(questions, rationales, strict=True):
            brief_question = templates.fill("brief", question=question)
            rationale = baseline.decode_tokens(token_ids)
            image_prompts.append((image, brief_question))
            rationale_prompts.append((templates.fill("with-rationale", rationale=rationale, question=brief_question),))
            rationale_lengths.append(len(token_ids) - token_ids.count(baseline.processor.tokenizer.pad_token_id))
        outputs = baseline.generate_batch_with_guidance(
            image_prompts, rationale_prompts, RATIONALE_WEIGHT, ANSWER_TOKENS
        )
        return [baseline.decode_tokens(token_ids) for token_ids in outputs]

    warmup_image_path, groups = load_workload(options)
    baseline.generate((Image.open(warmup_image_path), "Hello"), max_tokens=2)
    serial_runs = [
        time_call(options, answer_with_red, path, [question]) for path, questions in groups for question in questions
    ]
    batched_seconds = sum(time_call(options, answer_with_red, *group)[1] for group in groups)
    return {
        "single": mean(seconds for _, seconds in serial_runs[:: options.questions_per_image]),
        "serial": mean(seconds for _, seconds in serial_runs),
        "batched": batched_seconds / len(serial_runs),
        "rationale_tokens": mean(rationale_lengths),
        "answers": [answers[0] for answers, _ in serial_runs],
        "gigabytes": get_peak_gigabytes(),
    }


def run_in_subprocess(function, options):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, options).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--image-count", type=int, default=8)
    parser.add_argument("--questions-per-image", type=int, default=8)
    parser.add_argument("--edge", type=int, default=512)
    parser.add_argument("--rationale-tokens", type=int, default=32)
    parser.add_argument("--avx2", action="store_true", help="limit both sides to AVX2 on a CPU that has more")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a machine that is shared")
    options = parser.parse_args()
    if options.avx2:
        os.environ.update(AVX2_ENVIRONMENT)
    metrics = run_in_subprocess(measure_counterlens, options)
    stock_metrics = run_in_subprocess(measure_stock, options)
    print(f"{'seconds a question':<42}{'stock':>8}{'ours':>8}{'ratio':>8}")
    for label, key in [
        ("one question, new image", "single"),
        ("a batch; stock runs one at a time", "serial"),
        ("a batch; stock batches too", "batched"),
    ]:
        print(f"{label:<42}{stock_metrics[key]:>8.2f}{metrics[key]:>8.2f}{stock_metrics[key] / metrics[key]:>7.1f}x")
    for label, key in [("mean rationale tokens", "rationale_tokens"), ("peak memory, GB", "gigabytes")]:
        print(f"{label:<42}{stock_metrics[key]:>8.1f}{metrics[key]:>8.1f}")
    answer_pairs = zip(stock_metrics["answers"], metrics["answers"], strict=True)
    num_equal = sum(stock_answer == answer for stock_answer, answer in answer_pairs)
    print(f"same answer: {num_equal} of {len(metrics['answers'])}; kernel: {metrics['kernel']}")


if __name__ == "__main__":
    main()
