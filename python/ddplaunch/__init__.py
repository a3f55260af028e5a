"""Exports a PyTorch model, so that ddplaunch can train it from C++."""
