"""Runs a list of codecs on chunks in memory. Nothing in this package reads or writes a store.

Validation turns a list of codecs and a chunk's spec into a `CodecPlan`. `binding.build_chain` turns that plan
into a `chain.Chain`, a sequence of `steps` that encodes and decodes chunks of that spec. The engine uses
chains directly, and the public `pipeline.Pipeline` keeps a chain for each spec that it meets.

A *stack* is one array that holds several chunks along its first axis. A *bytes codec* is a codec from bytes
to bytes, such as a compressor or a checksum.
"""
