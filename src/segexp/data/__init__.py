"""Dataset readers, splits, the slice cache and batched augmentation."""
