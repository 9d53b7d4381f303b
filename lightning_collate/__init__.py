"""Fast, exact batching of variable-size data for PyTorch Lightning."""
