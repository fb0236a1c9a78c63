"""Tools to measure with: comparing drafters, running other engines, drawing tables and pictures."""
