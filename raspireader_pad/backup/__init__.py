"""Back up a reader's state to one file, and restore it."""
