"""Running a model file's `prepare`, and checking it for common mistakes."""
