"""Device names, the card inventory, virtual devices and kernel support."""
