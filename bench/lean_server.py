"""Ranges of a folder's files, 20 ms after each request, for little CPU time.

    python lean_server.py FOLDER      # prints its URL

The tests' server has a thread for each request, and takes more CPU time than decoding does. That
hides what the client could do on cores that the two share.
"""

import asyncio
import os
import re
import sys

DELAY = 0.02
_REQUEST = re.compile(rb"GET /([\w-]+\.h5) .*\nRange: bytes=(\d+)-(\d+)", re.S)


class Ranges(asyncio.Protocol):
    """A request is taken to come in one piece, as it does on loopback."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, request: bytes) -> None:
        asyncio.get_running_loop().call_later(DELAY, self._reply, *_REQUEST.match(request).groups())

    def _reply(self, name: bytes, first: bytes, last: bytes) -> None:
        with open(name, "rb", buffering=0) as file:
            status, start = os.fstat(file.fileno()), int(first)
            body = os.pread(file.fileno(), int(last) + 1 - start, start)
        head = (
            f'HTTP/1.1 206 Partial Content\r\nETag: "{status.st_mtime_ns}"\r\n'
            f"Content-Range: bytes {start}-{start + len(body) - 1}/{status.st_size}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        self._transport.write(head.encode() + body)


async def serve() -> None:
    server = await asyncio.get_running_loop().create_server(Ranges, "127.0.0.1", 0, backlog=512)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    asyncio.run(serve())
