"""From a column's cells to its values: numbers, truth values, dates or labels."""
