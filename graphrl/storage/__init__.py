"""Replay buffers, rollout files and datasets."""
