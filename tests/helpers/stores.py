"""Stores for the tests: S3 on loopback, and a wrapper that watches requests."""

import asyncio
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

from zarr.storage import FsspecStore, ObjectStore, WrapperStore


@contextmanager
def s3_server():
    """Run moto with an empty bucket named `bucket`, and yield its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            endpoint = f"http://127.0.0.1:{port}"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            # Create the bucket, retrying for about 30 seconds while the server starts.
            for attempts_left in range(300, -1, -1):
                try:
                    opener.open(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()
                    break
                except OSError:
                    if not attempts_left:
                        raise
                    time.sleep(0.1)
            yield endpoint
        finally:
            server.kill()


def s3_options(endpoint):
    return {
        "endpoint_url": endpoint,
        "key": "test",
        "secret": "test",
        "client_kwargs": {"region_name": "us-east-1"},
    }


def fsspec_store(endpoint, path):
    return FsspecStore.from_url(f"s3://bucket/{path}", storage_options=s3_options(endpoint))


def obstore_store(endpoint, path):
    from obstore.store import S3Store

    credentials = {"access_key_id": "test", "secret_access_key": "test", "region": "us-east-1"}
    return ObjectStore(
        S3Store("bucket", prefix=path, endpoint=endpoint, client_options={"allow_http": True}, **credentials)
    )


class Watched(WrapperStore):
    """A store wrapper that records requests.

    `gets` has the key and size of each read under `c/`, `sets` has each key written, and `most_active` is the
    highest number of concurrent reads.
    """

    def __init__(self, store, delay=0.002):
        super().__init__(store)
        self.delay = delay
        self.gets = []
        self.sets = []
        self.active = 0
        self.most_active = 0

    async def get(self, key, prototype, byte_range=None):
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        await asyncio.sleep(self.delay if key.startswith("c/") else 0)
        result = await super().get(key, prototype, byte_range)
        self.active -= 1
        if "/c/" in f"/{key}":
            self.gets.append((key, 0 if result is None else len(result)))
        return result

    async def set(self, key, value):
        self.sets.append(key)
        await super().set(key, value)
