"""From steps to packed steps and to PyG batches."""
