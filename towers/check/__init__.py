"""`towers check`: exactness and speed on this machine's cards, as a report that can be shared."""
