"""What a config trains with: losses, metrics, optimizers and averaging."""
