"""The trainer, and the collectors that feed it."""
