"""The built-in codecs, each in a file named after it, and the three base classes that users subclass.

A codec's class statement declares its traits: its stored names, who can read it, and so on. `core.traits`
documents those keywords, and `core.codec` documents the methods that a codec may override. The registry
imports every module of the subpackages, except for the shared helpers, whose names begin with an underscore.

`decode_chunk` raises a plain `ValueError` for damaged data, with a message that calls the chunk "it". The
caller turns that into a `CorruptDataError` which begins with "<codec> cannot decode this chunk".
"""

from codecjar._old_modules import keep_old_modules

keep_old_modules(__name__, ["flavours", "params"])
