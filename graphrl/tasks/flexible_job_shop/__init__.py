"""Flexible job shop scheduling."""
