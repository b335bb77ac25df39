"""Fits lossy weights to a text, and measures the result on another."""
