"""Converts decoded images to model inputs.

`normalization` dispatches on `Normalization.kind` to `strokes`, `object`, `centered` or `frame`. The other modules are
shared by several kinds. Every step commutes with 90° rotations.
"""
