"""A remote file as a Python stream, for what reads by seeking."""

import asyncio
import io
import os
from collections.abc import Iterable
from typing import Any

from h5fast._storage.remote import loop, transport
from h5fast._storage.remote.blocks import Reader
from h5fast._storage.remote.merging import transfers
from h5fast._storage.remote.transport import Pinned, naming


class Stream(io.RawIOBase):
    def __init__(self, file: Pinned) -> None:
        self._reader, self._position = Reader(file), 0
        self._expected: list[tuple[int, bytes]] = []  # where each starts

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch these side by side, in place of those of the last call."""
        file, self._expected = self._reader.file, []
        if self._reader.is_near:
            return
        inside = ((max(start, 0), min(stop, file.size), None) for start, stop in ranges)
        spans = [transfer[:2] for transfer in transfers(inside, transport.GAP, file.size or 1)]

        async def fetch_all() -> list[bytes]:
            return await asyncio.gather(*(transport.fetch_large(file, *span) for span in spans))

        with naming(file.url):
            contents = loop.run(fetch_all())
        self._expected = [(start, each) for (start, _), each in zip(spans, contents, strict=True)]

    def read(self, size: int = -1) -> bytes:
        start = self._position
        size = self._reader.file.size if size < 0 else size
        for first, content in self._expected:
            if first <= start and start + size <= first + len(content):
                found = content[start - first : start - first + size]
                break
        else:
            found = self._reader.read(start, size)
        self._position += len(found)
        return found

    def readinto(self, into: Any) -> int:
        found = self.read(len(into))
        into[: len(found)] = found
        return len(found)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._reader.file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
