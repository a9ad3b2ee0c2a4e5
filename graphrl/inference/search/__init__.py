"""Search for a good solution of one instance."""
