"""Robots that cross an arena without touching."""
