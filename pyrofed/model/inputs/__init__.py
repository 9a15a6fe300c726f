"""What users pass to a fit: clients, their data, and a model's signature."""
