"""Turns a conversation into a prompt, and the text of a reply into its reasoning, answer and tool calls."""
