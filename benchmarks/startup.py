"""The latency of `counterlens run` with warm disk caches, beside a stock script, and the duration of each stage.

python -m benchmarks.startup
"""

import gc
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

IMAGE_PATH = Path(__file__).parents[1] / "examples" / "coffee.jpg"
QUESTION = "Is there a spoon?"
STAGES = {
    "import torch": "import torch",
    "import LangGraph and the rest": "from counterlens import GraphContext; context = GraphContext()",
    "load the planner": "context.get_planner()",
    "import transformers and Numba": "import counterlens.decoders.loading",
    "load and pack the model": "context.get_model()",
    "load the detector": "context.get_detector()",
}
STOCK_SCRIPT = """
import sys
from PIL import Image
from benchmarks.stock import StockBaseline
baseline = StockBaseline("HuggingFaceTB/SmolVLM-500M-Instruct", size={"longest_edge": 512})
print(baseline.decode_tokens(baseline.generate((Image.open(sys.argv[1]), sys.argv[2]), max_tokens=128)[0]))
"""


def time_process(*arguments):
    """Return the elapsed seconds and the CPU seconds of Python with `arguments`."""
    start_cpu_time = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_time, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_time


def compare_with_stock():
    commands = {
        "run --method direct": ["-m", "counterlens", "run", "--method", "direct", "--device", "cpu"],
        "stock script": ["-c", STOCK_SCRIPT],
    }
    for label, arguments in commands.items():
        runs = [time_process(*arguments, IMAGE_PATH, QUESTION) for _ in range(3)]
        elapsed_seconds, cpu_seconds = map(median, zip(*runs, strict=True))
        print(f"{label:<32}{elapsed_seconds:>5.1f} s, {cpu_seconds:.1f} s of CPU time")


def time_run_command():
    """Return the seconds until the first step is printed, until the last, and until the process exits."""
    command = [sys.executable, "-m", "counterlens", "run", IMAGE_PATH, QUESTION, "--brief"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        line_times = [time.perf_counter() - start_time for _ in process.stderr]
    return line_times[0], line_times[-1], time.perf_counter() - start_time


def main():
    compare_with_stock()
    runs = [time_run_command() for _ in range(3)]
    first_step_time, answer_time, exit_time = map(median, zip(*runs, strict=True))
    print(f"first step {first_step_time:.1f} s, answer {answer_time:.1f} s, exit {exit_time:.1f} s")
    gc.set_threshold(200_000)  # as the command does
    namespace = {}
    for stage, code in STAGES.items():
        start_time = time.perf_counter()
        exec(code, namespace)
        print(f"{stage:<32}{time.perf_counter() - start_time:>5.1f} s")


if __name__ == "__main__":
    main()
