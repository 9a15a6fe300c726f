"""Other published methods, for comparison."""
