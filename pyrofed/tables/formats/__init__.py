"""From a file's bytes to its header and its rows of cells, for each format."""
