"""Describes each architecture as a composition of blocks, and traces it."""
