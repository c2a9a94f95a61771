"""Detects and counts the objects in an image."""
