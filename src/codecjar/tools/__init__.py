"""suggest, verify, convert, and the command line."""
