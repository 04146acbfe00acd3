"""Helpers for the tests of the server, the chat page and the command line."""

import threading
import time
from contextlib import contextmanager

import pytest
from PIL import Image

from counterlens.apps.server.sockets import bind_socket, create_uvicorn_server, get_socket_url
from counterlens.decoders.loading import load_engine
from counterlens.decoders.messages import get_prompt_images
from tests.image_files import encode_image

RED, BLUE, BLACK, WHITE = (255, 0, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255)


@contextmanager
def run_server(app, port=0):
    server_socket = bind_socket("127.0.0.1", port, None)
    server = create_uvicorn_server(app)
    url = get_socket_url(server_socket)
    thread = threading.Thread(target=server.run, args=[[server_socket]], daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


def create_client(url, key="none"):
    import openai  # it takes a second to import, and most users of this module do not need it

    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def wait_until(condition):
    for _ in range(24_000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("the condition was not met before the timeout")


def record_requests(model, monkeypatch):
    """Return a list that receives each later request to the engine of `model`."""
    engine = load_engine(model)
    requests = []
    generate = engine.generate

    def record_and_generate(request, on_token):
        requests.append(request)
        return generate(request, on_token)

    monkeypatch.setattr(engine, "generate", record_and_generate)
    return requests


def create_two_band_image(mode, top, bottom, size=(40, 60)):
    image = Image.new(mode, size, bottom)
    image.paste(Image.new(mode, (size[0], size[1] // 2), top))
    return image


def create_image_variants():
    """Map each file name to its bytes, and to the size and the top and bottom colors that a viewer shows."""
    image = create_two_band_image("RGB", RED, BLUE)
    size = image.size
    exif = Image.Exif()
    exif[0x0112] = 6
    palette = create_two_band_image("P", 0, 1)
    palette.putpalette([0, 0, 0, 0, 0, 0])
    extra_frames = {"save_all": True, "append_images": [Image.new("RGB", size, "green")]}
    return {
        "turned.jpg": (encode_image(image.rotate(90, expand=True), "JPEG", exif=exif), size, RED, BLUE),
        "rgba.png": (
            encode_image(create_two_band_image("RGBA", (0, 0, 0, 255), (0, 0, 0, 0)), "PNG"),
            size,
            BLACK,
            WHITE,
        ),
        "la.png": (encode_image(create_two_band_image("LA", (0, 255), (0, 0)), "PNG"), size, BLACK, WHITE),
        "palette.png": (encode_image(palette, "PNG", transparency=1), size, BLACK, WHITE),
        "deep.png": (
            encode_image(create_two_band_image("I;16", 64 * 257, 192 * 257), "PNG"),
            size,
            (64,) * 3,
            (192,) * 3,
        ),
        "cmyk.jpg": (encode_image(image.convert("CMYK"), "JPEG"), size, RED, BLUE),
        "phone.heic": (encode_image(image, "HEIF"), size, RED, BLUE),
        "phone.jpg": (encode_image(image, "HEIF", quality=90), size, RED, BLUE),
        "moving.gif": (encode_image(image, "GIF", **extra_frames), size, RED, BLUE),
        "scan.tiff": (encode_image(image, "TIFF"), size, RED, BLUE),
        "dot.png": (encode_image(Image.new("RGB", (1, 1), RED), "PNG"), (1, 1), RED, RED),
        "line.png": (encode_image(create_two_band_image("RGB", RED, BLUE, (1, 201)), "PNG"), (1, 201), RED, BLUE),
    }


def assert_image_variants_decoded(images):
    for image, (name, (_, size, top, bottom)) in zip(images, create_image_variants().items(), strict=True):
        corner_pixels = [*image.getpixel((0, 0)), *image.getpixel((0, image.height - 1))]
        assert (image.size, corner_pixels) == (size, pytest.approx([*top, *bottom], abs=16)), name


def get_request_images(request):
    return [image.decode() for image in get_prompt_images(request.streams[0])]
