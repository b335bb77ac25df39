"""The work behind each command: compile, export, inspect and verify."""
