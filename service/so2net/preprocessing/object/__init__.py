"""The kind `object`: segments one solid object from its background."""
