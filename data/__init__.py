"""Reads prompts, and has the target answer them, which makes a drafter's training data."""
