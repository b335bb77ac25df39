"""Reads a GGUF file, and makes a program and a vocabulary of it."""
