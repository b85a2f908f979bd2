"""A chain of codecs applied to one chunk: no I/O."""
