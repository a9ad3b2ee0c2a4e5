"""PettingZoo envs as graph envs, and the other way."""
