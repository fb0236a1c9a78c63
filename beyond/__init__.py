"""What we add to the papers: trees of drafts, copying from the text, and drafting what pays."""
