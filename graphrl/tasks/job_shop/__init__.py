"""Job shop scheduling."""
