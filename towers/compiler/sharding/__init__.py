"""Finds the rows: which values of a whole batch's trace are split over the towers, and which ops run on the parts."""
