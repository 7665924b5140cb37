"""The whole step as a graph: the batch fans out to the towers, and their results are reduced."""
