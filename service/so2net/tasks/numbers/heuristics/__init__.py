"""The threshold-based page reader."""
