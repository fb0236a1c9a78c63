"""Measuring: verdicts on drafters, other engines, and the manual's tables and pictures."""
