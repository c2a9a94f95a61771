"""Classifies one object per image, and estimates its angle."""
