"""What a codec is and declares, the plan for a list of codecs, and the built-in codecs by family."""
