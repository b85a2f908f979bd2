"""Lets a codec, which is ordinary blocking code, read ranges of a chunk in a remote store.

The codec runs until it asks for bytes that have not been fetched. Those are then fetched in one request, and
the codec runs again. Blosc takes two such *rounds*: one for its header and table, and one for its blocks.

The chunk may be replaced between two rounds. If the store names the version of each reply, the versions must
agree. If it doesn't, the earlier rounds are fetched again at the end, and must be unchanged. The values then
all come from the last round's single request, and the header that describes them is current.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

from codecjar.core.encoded_chunk import ByteRanges, EncodedChunk, require_length
from codecjar.errors import CorruptDataError
from codecjar.spec import BytesLike
from codecjar.stores.remote import gather
from codecjar.stores.store_io import ObjectPart

FetchRange: TypeAlias = Callable[[int, int], Awaitable[ObjectPart | None]]
"""Fetches the bytes of a chunk from a start to a stop, or up to its end. `None` means that it is absent."""

_MIN_HEAD_BYTES = 1 << 15
"""A request from the chunk's start gets at least this much, which usually includes Blosc's whole table."""
_MAX_ROUNDS = 4


class _NotFetched(BaseException):
    """Interrupts a codec that needs a range of bytes, or with `None`, all of them."""

    def __init__(self, byte_range: tuple[int, int] | None) -> None:
        super().__init__()
        self.byte_range = byte_range


class _FetchedRange(NamedTuple):
    start: int
    part: ObjectPart


class _RemoteChunk(EncodedChunk):
    """The ranges of a chunk that have been fetched so far.

    Attributes:
        fetched: The reply of each round.
        size: The chunk's length, if a reply has revealed it.
        unchecked_lengths: The arguments of the calls of `check_length` that need a request.
    """

    def __init__(self) -> None:
        self.fetched: list[_FetchedRange] = []
        self.size: int | None = None
        self.unchecked_lengths: set[tuple[int, bool]] = set()
        self._checked_lengths: set[tuple[int, bool]] = set()

    def read(self, start: int, stop: int) -> BytesLike:
        if self.size is not None:
            require_length(self.size, stop, exact=False)
        for offset, part in reversed(self.fetched):  # Values must come from the last round if they can.
            if offset <= start and stop <= offset + len(part.data):
                return memoryview(part.data)[start - offset : stop - offset]
        raise _NotFetched((start, stop))

    def read_all(self) -> BytesLike:
        if self.size is None:
            raise _NotFetched(None)
        return self.read(0, self.size)

    def prefetch(self, ranges: ByteRanges) -> None:
        self.read(min(start for start, _ in ranges), max(stop for _, stop in ranges))

    def check_length(self, length: int, *, exact: bool = False) -> None:
        if self.size is not None:
            require_length(self.size, length, exact=exact)
        elif (length, exact) not in self._checked_lengths:
            self.unchecked_lengths.add((length, exact))

    async def fetch_round(
        self, fetch: FetchRange, byte_range: tuple[int, int] | None, *, has_sizes: bool
    ) -> bool:
        """Fetch a range, if one is given, and check the lengths. Return false if anything is amiss."""
        lengths = [] if has_sizes else list(self.unchecked_lengths)
        # To check a length, ask for the last byte. For an exact length, also ask for one that must not exist.
        requests = [(length - 1, length + 1 if exact else length) for length, exact in lengths]
        if byte_range is not None:
            start, stop = byte_range
            requests.append((start, max(stop, _MIN_HEAD_BYTES) if start == 0 else stop))
        replies = await gather([fetch(*request) for request in requests])
        if not all(reply is not None and len(reply.data) == 1 for reply in replies[: len(lengths)]):
            return False
        self._checked_lengths.update(lengths)
        self.unchecked_lengths.clear()
        return byte_range is None or self._add(requests[-1], replies[-1])

    def _add(self, request: tuple[int, int], part: ObjectPart | None) -> bool:
        start, stop = request
        if part is None or any(part.version != earlier.part.version for earlier in self.fetched):
            return False
        self.size = part.size
        if len(part.data) != stop - start:
            if start > 0 or not len(part.data):
                return False
            self.size = len(part.data)  # The chunk is that short, or the server ignores ranges.
        self.fetched.append(_FetchedRange(start, part))
        return True

    async def is_unchanged(self, fetch: FetchRange) -> bool:
        """Say whether the replies of all rounds fit one version of the chunk."""
        earlier = [each for each in self.fetched[:-1] if each.part.version is None]
        replies = await gather([fetch(start, start + len(part.data)) for start, part in earlier])
        return all(
            reply is not None and bytes(reply.data) == bytes(part.data)
            for reply, (_, part) in zip(replies, earlier, strict=True)
        )


async def decode_in_rounds(
    decode: Callable[[EncodedChunk], Awaitable[None]], fetch: FetchRange, *, has_sizes: bool
) -> bool:
    """Run `decode` on a remote chunk, and fetch the ranges that it asks for.

    Args:
        decode: Decodes the chunk and delivers its values. It may be run several times.
        fetch: Fetches a range.
        has_sizes: Whether each reply of `fetch` gives the chunk's length.

    Returns:
        False if the caller must fetch and decode the whole chunk after all: because the codec needs all of
        it, or because it is absent, has changed or seems to be damaged.
    """
    chunk = _RemoteChunk()
    for _ in range(_MAX_ROUNDS):
        try:
            await decode(chunk)
        except _NotFetched as request:
            if request.byte_range is None or not await chunk.fetch_round(
                fetch, request.byte_range, has_sizes=has_sizes
            ):
                return False
        except CorruptDataError:
            return False
        else:
            return await chunk.fetch_round(fetch, None, has_sizes=has_sizes) and await chunk.is_unchanged(
                fetch
            )
    return False
