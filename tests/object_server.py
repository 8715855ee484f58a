"""Serves a folder on loopback as object stores do, with a delay and with faults on request.

    python object_server.py FOLDER      # prints its URL

It answers plain HTTP, and as much of the protocols of S3, Google Cloud Storage and Azure Blob
Storage as reading and listing need; each subdirectory is a bucket. `Served` controls it.
"""

import dataclasses
import json
import math
import random
import re
import select
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

FAULTS = ["throttle", "error", "reset", "cut", "stall", "stall in the body"]
AZURE_ACCOUNT = "dummyaccount"


@dataclasses.dataclass
class Settings:
    delay: float = 0  # seconds before each reply
    faults: list = dataclasses.field(default_factory=list)
    share: float = 1  # of the requests that meet one of those
    ignores_range: bool = False
    validators: tuple = ("ETag", "Last-Modified")
    needs: str = ""  # in the query or the Authorization header
    headers: dict = dataclasses.field(default_factory=dict)  # added to each file's response
    etag_format: str = '"{tag}"'  # also has the fields `mtime` and `size`
    max_range_bytes: int = 2**62
    range_alignment: int = 1
    rejects_range_past_end: bool = False
    omits_size: bool = False  # from Content-Range
    # Each has `status`, and optionally `headers`, `body`, `count`, and `match`, a regular
    # expression for the method and target. The first that matches replaces the response.
    responses: list = dataclasses.field(default_factory=list)
    redirects: dict = dataclasses.field(default_factory=dict)  # from a path to locations, in turn
    page_size: int = 2**31  # of a listing


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        """Takes new settings, if any, and tells the requests since the last such call."""
        given = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if given is not None:
            self.server.settings = Settings(**given)
        log, self.server.log = self.server.log, []
        self.say(200, json.dumps(log).encode())

    def do_GET(self):
        settings = self.settings = self.server.settings
        url = urlsplit(self.path)
        self.entry = {"path": unquote(url.path), "bytes": 0, "fault": None}
        self.entry |= {"target": self.path, "headers": dict(self.headers)}
        with self.server.lock:
            self.server.active += 1
            self.server.log.append(self.entry | {"active": self.server.active})
            self.entry = self.server.log[-1]
            if settings.faults and self.server.random.random() < settings.share:
                self.entry["fault"] = self.server.random.choice(settings.faults)
            response = self.take_scripted_response(url.path)
        try:
            time.sleep(settings.delay)
        finally:
            with self.server.lock:
                self.server.active -= 1
        fault = self.entry["fault"]
        if response:
            self.say(response["status"], response.get("body", "").encode(), response.get("headers"))
        elif settings.needs not in url.query + self.headers.get("Authorization", ""):
            self.say(403)
        elif fault in ("throttle", "error"):
            self.say(429 if fault == "throttle" else 503)
        elif fault in ("reset", "stall"):
            self.hang_up(fault)
        else:
            self.route(unquote(url.path).strip("/"), dict(parse_qsl(url.query)))

    do_HEAD = do_GET

    def take_scripted_response(self, path):
        for response in self.settings.responses:
            is_match = re.search(response.get("match", ""), f"{self.command} {self.path}")
            if is_match and response.setdefault("count", math.inf):
                response["count"] -= 1
                return response
        if locations := self.settings.redirects.get(path):
            locations.append(location := locations.pop(0))
            return {"status": 302, "headers": {"Location": location}}
        return None

    def route(self, name, query):
        root = self.server.root
        if name.startswith("download/storage/v1/b/"):
            name = name.removeprefix("download/storage/v1/b/").replace("/o/", "/", 1)
            if (root / name).is_dir():
                return self.say(404)
        elif name.startswith("storage/v1/b/"):
            return self.describe_for_google(name.removeprefix("storage/v1/b/"), query)
        elif name.startswith(AZURE_ACCOUNT):
            name = name.removeprefix(f"{AZURE_ACCOUNT}/")
            if query.get("comp") == "list":
                return self.list_for_azure(name, query)
            if "restype" not in query and (root / name).is_dir():
                return self.say(416)  # a hierarchical namespace has an empty blob for it
        elif query.get("list-type") == "2":
            return self.list_for_s3(name, query)
        path = root / query.get("file", name)
        if path.is_dir():
            names = (quote(each.name) + "/" * each.is_dir() for each in path.iterdir())
            page = "".join(f'<a href="{each}">link</a>' for each in [*names, "?C=N"])
            return self.say(200, page.encode(), {"Content-Type": "text/html"})
        return self.send_file(path) if path.is_file() else self.say(404)

    def listed(self, bucket, query, token_name, has_markers=False):
        """Return one page: the object names, the common prefixes, and the next page's token."""
        directory, prefix = self.server.root / bucket, query.get("prefix", "")
        paths = (directory / prefix.rpartition("/")[0]).rglob("*")
        names = [
            str(path.relative_to(directory)) for path in paths if has_markers or path.is_file()
        ]
        pattern = re.escape(prefix) + ("[^/]*/?" if query.get("delimiter") else ".*")
        entries = sorted({match[0] for name in names if (match := re.match(pattern, name))})
        start = int(query.get(token_name, 0))
        page = entries[start : (stop := start + self.settings.page_size)]
        prefixes = [entry for entry in page if entry.endswith("/")]
        token = str(stop) if stop < len(entries) else ""
        return [entry for entry in page if not entry.endswith("/")], prefixes, token

    def list_for_s3(self, bucket, query):
        names, prefixes, token = self.listed(bucket, query, "continuation-token")
        fields = [f"<Contents><Key>{escape(name)}</Key></Contents>" for name in names]
        fields += [
            f"<CommonPrefixes><Prefix>{escape(prefix)}</Prefix></CommonPrefixes>"
            for prefix in prefixes
        ]
        fields.append(f"<IsTruncated>{json.dumps(bool(token))}</IsTruncated>")
        fields.append(f"<NextContinuationToken>{token}</NextContinuationToken>")
        self.say(200, f"<ListBucketResult>{''.join(fields)}</ListBucketResult>".encode())

    def describe_for_google(self, name, query):
        bucket, _, key = name.partition("/o")
        key = key.removeprefix("/")

        def item(key):
            status = (self.server.root / bucket / key).stat()
            return {"name": key, "size": status.st_size, "generation": tag_of(status)}

        if key and not (self.server.root / bucket / key).is_file():
            return self.say(404)
        if key:
            return self.say(200, json.dumps(item(key)).encode())
        names, prefixes, token = self.listed(bucket, query, "pageToken")
        page = {"items": list(map(item, names)), "prefixes": prefixes}
        return self.say(200, json.dumps(page | {"nextPageToken": token or None}).encode())

    def list_for_azure(self, bucket, query):
        names, prefixes, token = self.listed(bucket, query, "marker", has_markers=True)
        entries = [f"<BlobPrefix><Name>{escape(each)}</Name></BlobPrefix>" for each in prefixes]
        for name in names:
            path = self.server.root / bucket / name
            size = 0 if path.is_dir() else path.stat().st_size
            properties = f"<Content-Length>{size}</Content-Length><BlobType>BlockBlob</BlobType>"
            metadata = "<hdi_isfolder>true</hdi_isfolder>" * path.is_dir()
            entries.append(
                f"<Blob><Name>{escape(name)}</Name><Properties>{properties}</Properties>"
                f"<Metadata>{metadata}</Metadata></Blob>"
            )
        body = f'<EnumerationResults ContainerName="{bucket}"><Blobs>{"".join(entries)}</Blobs>'
        body += f"<NextMarker>{token}</NextMarker></EnumerationResults>"
        self.say(200, body.encode(), {"Content-Type": "application/xml"})

    def send_file(self, path):
        settings = self.settings
        with path.open("rb") as file:
            status = path.stat()
            known = {
                "ETag": settings.etag_format.format(
                    tag=tag_of(status), mtime=int(status.st_mtime), size=status.st_size
                ),
                "Last-Modified": formatdate(status.st_mtime, usegmt=True),
            }
            headers = {name: known[name] for name in settings.validators} | settings.headers
            headers["x-ms-blob-type"] = "BlockBlob"
            code, start, stop = 200, 0, status.st_size
            wanted = self.headers.get("Range") or self.headers.get("x-ms-range")
            if wanted and not settings.ignores_range:
                first, last = wanted.removeprefix("bytes=").split("-")
                code, start, stop = 206, int(first), min(int(last or stop) + 1, stop)
                is_past_end = int(last or 0) >= status.st_size
                if start >= stop or (is_past_end and settings.rejects_range_past_end):
                    return self.say(416, b"", {"Content-Range": f"bytes */{status.st_size}"})
                stop = min(stop, start + settings.max_range_bytes)
                start -= start % settings.range_alignment
                stop = min(stop + -stop % settings.range_alignment, status.st_size)
                total = "*" if settings.omits_size else status.st_size
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{total}"
            self.start(code, stop - start, headers)
            fault = self.entry["fault"]
            size = (stop - start) // (2 if fault else 1) * (self.command == "GET")
            self.entry["bytes"] = size
            if size:
                self.connection.sendfile(file, start, size)
        return self.hang_up(fault) if fault else None

    def hang_up(self, fault):
        # A stall lasts until the client gives up, or the settings change.
        while fault.startswith("stall") and self.settings is self.server.settings:
            if select.select([self.connection], [], [], 0.05)[0]:
                break
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        self.close_connection = True

    def start(self, code, length, headers):
        self.send_response_only(code)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()

    def say(self, code, body=b"", headers=None):
        self.start(code, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)


def tag_of(status):
    return f"{status.st_mtime_ns}{status.st_ino}"


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.settings, self.log, self.active = root, Settings(), [], 0
        self.lock, self.random = threading.Lock(), random.Random(0)

    def handle_error(self, *_):
        """Clients hang up when they have seen enough."""


class Served:
    """The server, in a process of its own."""

    def __init__(self, folder, script=None):
        self.folder = Path(folder)
        command = [sys.executable, "-S", script or __file__, folder]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.root = self.process.stdout.readline().strip()

    def url(self, path):
        return f"{self.root}/{quote(str(Path(path).relative_to(self.folder)), '/*')}"

    def set(self, **settings):
        """All others go back to their defaults. It forgets the requests so far."""
        self._post(settings)

    def requests(self):
        """Since the last call: each one's path, target, headers, bytes, fault and active count."""
        return self._post(None)

    def _post(self, settings):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.root, json.dumps(settings).encode()) as reply:
            return json.load(reply)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


if __name__ == "__main__":
    server = Server(Path(sys.argv[1]))
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
