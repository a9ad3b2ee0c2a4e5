"""Using a policy: playing, evaluating and solving."""
