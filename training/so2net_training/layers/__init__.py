"""Typed features, and layers that are equivariant to a group acting on them."""
