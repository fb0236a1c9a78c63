"""What train.py leans on: its defaults, optimiser, checkpoints and exam."""
