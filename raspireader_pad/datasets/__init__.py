"""Find, load, label, deduplicate and split stored presentations."""
