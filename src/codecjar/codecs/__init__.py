"""The codecs that users instantiate, each in a file of its own name, and the roles that they subclass."""
