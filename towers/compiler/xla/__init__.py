"""Groups a tower's arithmetic into functions, and decides which of them XLA compiles."""
