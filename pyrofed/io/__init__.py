"""Trees of tensors as bytes and as files, and the source of a model file."""
