"""The rounds that all minibatch methods share."""
