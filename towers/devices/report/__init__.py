"""What `towers devices` reports: the listing, the self-test of copies, and the timings."""
