"""The base classes, the registry, and the codecs by family."""

# Importing a family registers its codecs.
from codecjar.codecs import (  # noqa: F401
    blocks,
    casting,
    checksums,
    deflate,
    delta,
    pcodec,
    rounding,
    scaling,
    shuffle,
    streams,
    zfp,
    zstd,
)
