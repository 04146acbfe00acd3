"""Peak resident memory of `counterlens batch` on twelve-megapixel photographs.

    python -m benchmarks.photo_memory PHOTO [--counts 1,64,640] [--model NAME] [other options of batch]

PHOTO is enlarged to 4000x3000 with sensor-like noise. Each copy has another digest, so no cache can share their work.
The default model is a tiny random SmolVLM, so the figures show what the images cost, and not what a model's cache does.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageChops

from counterlens.runtime.caches import MIB

PHOTO_SIZE = (4000, 3000)
SAVE_TINY_MODEL = "import sys, pathlib, tests.tiny_models as m; m.save_smolvlm(pathlib.Path(sys.argv[1]))"


def encode_large_photo(path: Path) -> bytes:
    image = Image.open(path).convert("RGB").resize(PHOTO_SIZE)
    noise = Image.effect_noise(PHOTO_SIZE, 7).convert("RGB")
    buffer = io.BytesIO()
    ImageChops.add(image, noise, offset=-128).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def write_questions(directory: Path, photo_data: bytes, photo_count: int) -> Path:
    rows = []
    for index in range(photo_count):
        (directory / f"{index}.jpg").write_bytes(photo_data + index.to_bytes(4))  # decoders ignore trailing bytes
        rows.append({"id": index, "image": f"{index}.jpg", "question": "Is there a cup?"})
    path = directory / f"questions-{photo_count}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def measure_peak_memory(command: list[str]) -> int:
    """Run `command`, and return its peak resident size in bytes."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(wait_status), command)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--counts", default="1,64,640")
    parser.add_argument("--model")
    options, batch_options = parser.parse_known_args()
    photo_data = encode_large_photo(options.photo)
    print(f"each photograph: {len(photo_data) / MIB:.1f} MB")
    with tempfile.TemporaryDirectory() as directory:
        if not options.model:  # in a subprocess, because a child's peak starts at the resident size of its parent
            subprocess.run([sys.executable, "-c", SAVE_TINY_MODEL, directory], check=True)
        for photo_count in map(int, options.counts.split(",")):
            questions_path = write_questions(Path(directory), photo_data, photo_count)
            command = [sys.executable, "-m", "counterlens", "batch", str(questions_path)]
            command += ["--model", options.model or directory, "--answer-tokens", "2", *batch_options]
            print(f"{photo_count:>5} photographs {measure_peak_memory(command) / MIB:>6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
