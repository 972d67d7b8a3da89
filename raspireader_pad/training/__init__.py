"""Model training with PyTorch. The scoring path never imports this package."""
