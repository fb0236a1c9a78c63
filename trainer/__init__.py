"""The parts of a training run: its defaults, optimiser, checkpoints and closing test."""
