"""Reruns the paper's experiments, and writes the tables and figures that compare ours with it."""
