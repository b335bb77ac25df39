"""MindSpore's MindIR format."""
