"""A plan of several analyses: what it says, how each is answered, and what they found."""
