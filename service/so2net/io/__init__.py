"""Decodes and encodes images, and enforces size limits. Does not depend on models."""
