"""What a codec is: its base class, what it declares, its parameters, and the registry of its names."""
