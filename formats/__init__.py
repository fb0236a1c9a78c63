"""Model folders: their configs, weights, tokenizers and chat templates, here or on the hub."""
