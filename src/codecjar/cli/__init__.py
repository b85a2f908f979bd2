"""The `codecjar` command."""
