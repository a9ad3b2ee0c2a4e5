"""The old homes of names that users' pickles hold. No code belongs here."""
