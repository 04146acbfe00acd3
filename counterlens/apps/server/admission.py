"""Limits the number of requests in flight and the bytes of their bodies."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException

from counterlens.runtime.caches import MIB

MAX_BYTES_IN_FLIGHT = 96 * MIB  # above the limit for one body, so that one slow upload never blocks all others
SMALL_BODY_BYTES = MIB  # a body up to this size never waits


class AdmissionController:
    """Admits up to `max_requests`. A large request waits, unread, while the running ones hold `max_bytes`."""

    def __init__(self, max_requests: int, max_bytes: int = MAX_BYTES_IN_FLIGHT) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self.request_count = 0
        self.reserved_bytes = 0
        self._queue_lock = asyncio.Lock()  # first in, first out, so that the largest request is not starved
        self._bytes_released = asyncio.Event()

    @asynccontextmanager
    async def admit_request(self) -> AsyncIterator[Reservation]:
        """Count one request, or raise 429 at `max_requests`. Its reservation starts empty and is released on exit."""
        if self.request_count >= self.max_requests:
            raise HTTPException(429, f"the queue is full at {self.max_requests}; try again soon")
        reservation = Reservation(self)
        self.request_count += 1
        try:
            yield reservation
        finally:
            self.request_count -= 1
            reservation.resize(0)

    async def wait_for_bytes(self, byte_count: int) -> None:
        """Return when `byte_count` more bytes fit in `max_bytes`, or when no other request holds any."""
        async with self._queue_lock:
            while self.reserved_bytes and self.reserved_bytes + byte_count > self.max_bytes:
                self._bytes_released.clear()
                await self._bytes_released.wait()

    def add_reserved_bytes(self, difference: int) -> None:
        """Change `reserved_bytes` by `difference`, which is negative for a release."""
        self.reserved_bytes += difference
        self._bytes_released.set()


class Reservation:
    """The bytes that one request holds in `controller`."""

    def __init__(self, controller: AdmissionController) -> None:
        self._controller = controller
        self._byte_count = 0

    async def acquire(self, byte_count: int) -> None:
        """Wait until `byte_count` bytes are free, and reserve them."""
        if byte_count > SMALL_BODY_BYTES:
            await self._controller.wait_for_bytes(byte_count)
        self.resize(byte_count)

    def resize(self, byte_count: int) -> None:
        """Reserve exactly `byte_count` bytes, without waiting."""
        self._controller.add_reserved_bytes(byte_count - self._byte_count)
        self._byte_count = byte_count
