"""What model.py, drafter.py and our tokenizer lack: other families, and published drafters."""
