"""The call `fit`, from its arguments to its result."""
