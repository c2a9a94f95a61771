"""Model bundles: the manifest, its storage, and the registry of loaded models."""
