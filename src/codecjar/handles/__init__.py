"""Arrays and groups: creating, opening, pickling, and arriving in another process."""
