"""Resolves the image references of messages and tool calls. They are untrusted, so paths and URLs are opt-in."""

import base64
import binascii
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import httpx

from counterlens.errors import InputError
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB

MAX_DOWNLOAD_BYTES = 50 * MIB
DOWNLOAD_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class ImageResolver:
    """Reads the images that an untrusted caller names.

    Attributes:
        image_directory: The only directory from which paths are read. None refuses every path.
        fetch_urls: Whether HTTP URLs are downloaded.
    """

    image_directory: Path | None = None
    fetch_urls: bool = False

    def read(self, reference: str) -> bytes:
        """Return the bytes of `reference`, which is a data URL, an HTTP URL, a file URL or a path."""
        scheme = reference[:8].lower().partition(":")[0]
        if scheme == "data":
            return decode_data_url(reference)
        if scheme in ("http", "https"):
            return self._fetch_url(reference)
        return self._read_file(url2pathname(urlsplit(reference).path) if scheme == "file" else reference)

    def _read_file(self, name: str) -> bytes:
        if self.image_directory is None:
            raise InputError("images are not read from paths; send base64 data, or set image_folder (--image-folder)")
        # The message is the same whether or not the file exists, so it reveals nothing outside the directory.
        not_found_error = InputError(f"{name[:200]}: no such file in the image folder")
        try:
            path = (self.image_directory / name).resolve()
            if path.is_relative_to(self.image_directory.resolve()) and path.is_file():
                return ImageInput.read(path).data
        except (OSError, ValueError, RuntimeError) as error:
            raise not_found_error from error
        raise not_found_error

    def _fetch_url(self, url: str) -> bytes:
        if not self.fetch_urls:
            raise InputError("images are not fetched from URLs; send base64 data, or set fetch_urls (--fetch-urls)")
        try:
            with httpx.stream("GET", url, timeout=DOWNLOAD_TIMEOUT_SECONDS, follow_redirects=True) as response:
                if not response.is_success:
                    raise InputError(f"the image's URL gave status {response.status_code}")
                return _read_response_body(response)
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # `url` may be signed, so the message omits it
            raise InputError(f"the image's URL could not be fetched ({type(error).__name__})") from error


def decode_data_url(url: str) -> bytes:
    """Return the bytes of the base64 data URL `url`, which may be percent-encoded."""
    return decode_base64(unquote(url.partition(",")[2]))


def decode_base64(text: str) -> bytes:
    """Decode the standard or URL-safe base64 `text` of an image. Padding and whitespace are optional."""
    try:
        return base64.urlsafe_b64decode(text + "==")
    except (binascii.Error, ValueError) as error:
        raise InputError("the image's data is not valid base64") from error


def _read_response_body(response: httpx.Response) -> bytes:
    body = bytearray()
    deadline = time.monotonic() + DOWNLOAD_TIMEOUT_SECONDS
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > MAX_DOWNLOAD_BYTES or time.monotonic() > deadline:
            raise InputError(
                f"the image's URL gave over {MAX_DOWNLOAD_BYTES // MIB} MB or took over {DOWNLOAD_TIMEOUT_SECONDS} s"
            )
    return bytes(body)
