"""Prompts in, the target's own responses out."""
