"""How a step is compiled, and the trial that settles it."""
