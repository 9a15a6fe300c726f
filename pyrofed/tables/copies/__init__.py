"""Finding rows that are given twice."""
