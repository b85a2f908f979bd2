"""The base classes, the registry, and the codecs by family."""
