"""The kinds of action, and who takes them in an env."""
