"""Whole-image classification with pose estimation."""
