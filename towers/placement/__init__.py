"""Where a graph's ops run: read, predict, explain, rewrite and report."""
