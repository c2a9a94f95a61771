"""Dataset readers, preprocessing, splitting and augmentation."""
