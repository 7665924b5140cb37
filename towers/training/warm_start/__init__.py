"""Starting from weights that something else wrote."""
