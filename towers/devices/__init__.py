"""Device names, the GPU inventory, virtual devices and kernel support."""
