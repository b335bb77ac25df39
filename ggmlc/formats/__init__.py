"""File formats of the vendors. These modules serialise, and make no decision about a model."""
