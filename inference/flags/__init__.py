"""A study of right and wrong fits, from which the thresholds of the flag are set."""
