"""Measures accuracy and time by `image_edge`, on generated price lists in four font sizes.

    python -m benchmarks.tiles [--edges 512 1024 2048]

For photographs, give `counterlens eval` the same `--image-edge`.
"""

import argparse
import random
import time

from PIL import Image, ImageDraw, ImageFont

from counterlens import Settings, build_graph

PAGE_SIZE = (1240, 1754)
LINE_COUNTS = (8, 20, 40, 70)
QUESTIONS_PER_PAGE = 6
PRODUCTS = ["apples", "bread", "butter", "cheese", "coffee", "eggs", "flour", "honey", "milk", "rice", "soap", "tea"]


def draw_price_list(line_count, rng):
    """Return an A4 page of `line_count` lines that fill its height, and the prices to ask for."""
    page = Image.new("RGB", PAGE_SIZE, "white")
    line_height = PAGE_SIZE[1] // (line_count + 2)
    font = ImageFont.load_default(0.7 * line_height)
    prices = {name: str(rng.randint(100, 999)) for name in rng.sample(PRODUCTS, QUESTIONS_PER_PAGE)}
    distractors = [(f"item {index}", rng.randint(100, 999)) for index in range(line_count - QUESTIONS_PER_PAGE)]
    for line_number, (name, price) in enumerate(rng.sample([*prices.items(), *distractors], line_count), 1):
        ImageDraw.Draw(page).text((90, line_number * line_height), f"{name}: ${price}", "black", font)
    return page, prices


def count_correct_answers(graph, page, prices):
    results = graph.batch([{"images": [page], "question": f"What is the price of {name}?"} for name in prices])
    return sum(price in result["answer"] for price, result in zip(prices.values(), results, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, nargs="+", default=[512, 1024, 2048])
    parser.add_argument("--pages", type=int, default=2, help="pages for each font size")
    arguments = parser.parse_args()
    rng = random.Random(0)
    pages = [(count, *draw_price_list(count, rng)) for count in LINE_COUNTS for _ in range(arguments.pages)]
    for edge in arguments.edges:
        graph = build_graph(Settings(method="direct", brief=True, image_edge=edge))
        graph.invoke({"question": "Hello", "options": {"answer_tokens": 1}})
        correct_counts = dict.fromkeys(LINE_COUNTS, 0)
        start_time = time.perf_counter()
        for line_count, page, prices in pages:
            correct_counts[line_count] += count_correct_answers(graph, page, prices)
        seconds_per_page = (time.perf_counter() - start_time) / len(pages)
        scores = ", ".join(f"{line_count} lines {count}" for line_count, count in correct_counts.items())
        question_count = QUESTIONS_PER_PAGE * arguments.pages
        print(f"edge {edge}: correct of {question_count}: {scores}; {seconds_per_page:.1f} s a page", flush=True)


if __name__ == "__main__":
    main()
