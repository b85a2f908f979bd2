"""What a codec is: its base class, traits and parameters, the registry of codecs, and checks of values."""
