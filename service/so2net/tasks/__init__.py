"""One package for each task, with its operations and its result type."""
