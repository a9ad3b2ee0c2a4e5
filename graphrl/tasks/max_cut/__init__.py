"""Weighted maximum cut."""
