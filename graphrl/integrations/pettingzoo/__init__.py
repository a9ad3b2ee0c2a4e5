"""PettingZoo envs as graph envs."""
