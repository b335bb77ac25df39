"""Reads GGUF files: the header, the keys, the tensors and the vocabulary."""
