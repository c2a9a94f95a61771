"""Metrics and figures that do not depend on a task."""
