"""Loads an artefact of any target, and generates text with it."""
