"""The training loop, and the pipeline from a recipe to a bundle."""
