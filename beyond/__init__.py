"""What goes beyond the papers: trees, lookup, a previous-token head and pacing."""
