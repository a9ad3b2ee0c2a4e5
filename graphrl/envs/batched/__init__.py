"""Envs that step all their instances with tensor operations."""
