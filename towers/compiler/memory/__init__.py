"""What a step holds on each card: the prediction, the settings that fit, and running out."""
