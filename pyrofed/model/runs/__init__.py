"""Running a model at chosen values, once or in batches."""
