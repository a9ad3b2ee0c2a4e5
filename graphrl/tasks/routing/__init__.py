"""Packet routing over congested links."""
