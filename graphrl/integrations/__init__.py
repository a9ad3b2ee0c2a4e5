"""Adapters for other libraries. Each is an optional extra, imported on first use."""
