"""Selections become tasks, which one routine reads and one writes."""
