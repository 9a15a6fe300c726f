"""Whether the default fit finds the modes that hold the mass, on random multimodal problems."""
