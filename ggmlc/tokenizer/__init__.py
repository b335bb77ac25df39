"""A model's vocabulary, and the code that writes it for a runtime."""
