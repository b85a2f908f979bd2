"""The codecs that users instantiate, each in a file of its own name, and the roles that they subclass."""

from codecjar._old_modules import keep_old_modules

keep_old_modules(__name__, ["flavours", "params"])
