"""The kind `strokes`: extracts one drawn character, and renders it at a standard size and stroke width."""
