"""A folder over HTTP on loopback, with the delays and the faults of real servers.

`PYTHONPATH=tests python -m helpers.http_server FOLDER SECONDS` serves it from a process of its own, and
prints the address.
"""

import asyncio
import os
import re
import sys
import threading
from pathlib import Path

from zarr.storage import FsspecStore, ObjectStore


class Server:
    """Use it in a `with` block. The attributes may be changed while it runs.

    Attributes:
        ranges: `"kept"`; `"ignored"`, for the whole file every time; or `"short"`, for a byte too few.
        heeds_if_match: Whether a request for another version is refused.
        before: Called with the count of chunk requests so far, before each is answered.
        requests: The path and the range of each request for a chunk or a shard.
        most_active: The highest number of concurrent requests so far.
    """

    def __init__(self, folder, delay=0.0):
        self.folder = Path(folder)
        self.delay = delay
        self.ranges = "kept"
        self.heeds_if_match = True
        self.before = lambda count: None
        self.requests = []
        self.active = 0
        self.most_active = 0

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(started),), daemon=True)
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *details):
        self._stop()
        self._thread.join()

    async def _serve(self, started):
        server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0, backlog=1024)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        stopped = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._stop = lambda: loop.call_soon_threadsafe(stopped.set)
        started.set()
        await stopped.wait()
        server.close()

    async def _handle_connection(self, reader, writer):
        try:
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                method, path, _ = first.split()
                if "/c/" in path:
                    self.requests.append((path, headers.get("range")))
                    self.before(len(self.requests))
                self.active += 1
                self.most_active = max(self.most_active, self.active)
                await asyncio.sleep(self.delay)
                self.active -= 1
                status, fields, body = self._reply(self.folder / path.lstrip("/"), headers)
                head = [f"HTTP/1.1 {status} -", f"Content-Length: {len(body)}", *fields, "", ""]
                writer.write("\r\n".join(head).encode() + (body if method == "GET" else b""))
                await writer.drain()
        except (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            pass
        finally:
            writer.close()

    def _reply(self, path, headers):
        """Return the status, the header lines and the body of the response."""
        if not path.is_file():
            return 404, [], b""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size
            tag = f'"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"'
            if self.heeds_if_match and headers.get("if-match", tag) != tag:
                return 412, [], b""
            if "range" not in headers or self.ranges == "ignored":
                return 200, [f"ETag: {tag}"], file.read()
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", headers["range"]).groups()
            start = int(first) if first else max(size - int(last), 0)
            stop = min(int(last) + 1, size) if first and last else size
            if self.ranges == "short":
                stop -= 1
            if start >= size:
                return 416, [f"Content-Range: bytes */{size}"], b""
            file.seek(start)
            fields = [f"ETag: {tag}", f"Content-Range: bytes {start}-{stop - 1}/{size}"]
            return 206, fields, file.read(stop - start)


def through_fsspec(url):
    return FsspecStore.from_url(url, read_only=True)


def through_obstore(url):
    from obstore.store import HTTPStore

    return ObjectStore(HTTPStore.from_url(url, client_options={"allow_http": True}), read_only=True)


if __name__ == "__main__":
    with Server(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()
