"""A posterior under another prior, without the clients."""
