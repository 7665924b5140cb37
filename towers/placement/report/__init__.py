"""What `inspect` finds, as tables and as a page."""
