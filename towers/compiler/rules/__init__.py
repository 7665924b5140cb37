"""The op table: the axes along which each op can be cut. An op that is not listed runs whole."""
