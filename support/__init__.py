"""Code shared by `tests` and `benchmarks`, which do not import each other. It is not shipped."""
