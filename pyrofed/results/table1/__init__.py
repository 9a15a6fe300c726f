"""Table 1 of a paper: who was in the study, from sums."""
