"""Envs that step one instance on plain values."""
