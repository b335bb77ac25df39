"""Checks an artefact against the GGUF file that it was compiled from."""
