"""The target of a conversion as a whole: claiming it, and making it open."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from codecjar import _zarr_compat as compat
from codecjar.errors import ConfigError
from codecjar.stores.place import Place

_MARKER = ".codecjar-convert"


def icechunk_session(place: Place) -> Any:
    """Return the session, if it is Icechunk's store. That holds nothing but the keys of format 3."""
    store: Any = compat.unwrapped(place.store)
    return store.session if type(store).__module__.startswith("icechunk.") else None


class Claim:
    """One job's hold on a target.

    Attributes:
        job: The same for the same source and the same metadata.
        mode: What suits what the target holds, as for `Target`.

    Raises:
        ConfigError: It holds something else.
    """

    def __init__(self, source: Place, target: Place, memory: Mapping[str, Any]) -> None:
        self._target, self._session = target, icechunk_session(target)
        # Deepest first, and attributes before the document that they belong to: the root opens last of all.
        order = sorted(memory, key=lambda key: (-key.count("/"), key.endswith((".zarray", ".zgroup")), key))
        self._documents = {key: memory[key].to_bytes() for key in order}
        self.job = hashlib.sha256(repr((source.name, self._documents)).encode()).hexdigest()
        self._has_marker = target.store.supports_deletes and self._session is None
        if target.store.read_only:
            raise ConfigError(f"the target {target} is read-only")
        self.mode = self._mode()

    def _mode(self) -> str:
        target = self._target
        marker = None if self._session is not None else target.get([_MARKER])[0]
        if marker is not None and bytes(marker) == self.job.encode():
            return "resume"
        if marker is not None:
            raise ConfigError(f"{target} holds part of another conversion: finish that, or delete it")
        if all(key.startswith(_MARKER) for key in target.listing()):
            return "new"
        present = [data and _parsed(data) for data in target.get(list(self._documents))]
        if present != list(map(_parsed, self._documents.values())):
            raise ConfigError(f"the target {target} holds other data: choose an empty one")
        # Perhaps it is this very job, finished, or in a session that is still open, begun.
        return "resume" if self._session is not None and self._session.has_uncommitted_changes else "compare"

    def begin(self) -> None:
        if self.mode == "new" and self._has_marker:
            self._target.put({_MARKER: self.job.encode()})
        elif self.mode == "new" and self._session is not None:
            # Icechunk takes no chunk before its array. Nobody else sees any of it until the commit.
            for key in reversed(self._documents):
                self._target.put({key: self._documents[key]})

    def abandon(self) -> None:
        """Empty the target again, if it was empty, so that a job that can never finish blocks no other."""
        if self.mode == "new" and self._target.store.supports_deletes:
            self._target.clear()

    def finish(self) -> None:
        if self.mode == "compare" or self._session is not None:
            return
        for key, data in self._documents.items():
            self._target.put({key: data})
        if self._has_marker:
            listing = self._target.listing() if self.mode == "resume" else ()
            leftovers = [key for key in listing if key.endswith(".partial") or key.startswith(f"{_MARKER}-")]
            self._target.put(dict.fromkeys([*leftovers, _MARKER]))


def _parsed(data: Any) -> str | None:
    try:
        return json.dumps(json.loads(bytes(data)), sort_keys=True)
    except ValueError:
        return None
