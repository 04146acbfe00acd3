"""Measures CPU time and peak memory by page count, for a question about one page of a scanned PDF.

python -m benchmarks.pages [--pages 5 20]
"""

import argparse
import io
import random
import resource
import time

from PIL import Image, ImageDraw, ImageFont

from benchmarks.tiles import PAGE_SIZE, PRODUCTS
from counterlens import build_graph

LINES_PER_PAGE = 12
TARGET_POSITION = 0.85  # page 17 of 20


def draw_page(lines):
    page = Image.new("L", PAGE_SIZE, "white")
    ImageDraw.Draw(page).multiline_text((90, 90), "\n".join(lines), "black", ImageFont.load_default(28), spacing=24)
    return page


def create_scanned_pdf(page_count, target_page, code):
    """Return a PDF with no text layer, in which only `target_page` has the gate `code`."""
    rng = random.Random(page_count)
    pages = []
    for number in range(1, page_count + 1):
        lines = [f"Crates of {rng.choice(PRODUCTS)} received: {rng.randint(10, 99)}" for _ in range(LINES_PER_PAGE)]
        if number == target_page:
            lines[LINES_PER_PAGE // 2] = f"Warehouse gate code: {code}"
        pages.append(draw_page(lines))
    file = io.BytesIO()
    pages[0].save(file, "PDF", save_all=True, append_images=pages[1:], resolution=150)
    return file.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, nargs="+", default=[5, 20])
    graph = build_graph()
    for index, page_count in enumerate([1, *parser.parse_args().pages]):
        target_page = round(TARGET_POSITION * page_count)
        code = f"ZK-{7700 + page_count}"
        document = create_scanned_pdf(page_count, target_page, code)
        start_time = time.process_time()
        result = graph.invoke({"images": [document], "question": "What is the code for the gate?"})
        seconds = time.process_time() - start_time
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        if index:  # the first question loads the models
            is_correct = result["value"] == code and result["evidence"][0].get("page") == target_page
            print(f"{page_count} pages: correct {is_correct}; {seconds:.1f} CPU s; peak {peak_megabytes:.0f} MB")


if __name__ == "__main__":
    main()
