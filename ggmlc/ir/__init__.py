"""A small, immutable, high-level representation of a model, and its meaning in numpy."""
