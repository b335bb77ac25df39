"""Errors, child processes and other helpers that know nothing about models."""
