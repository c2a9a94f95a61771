"""Rotates images."""
