"""Small problems as a newcomer would write them, each with raw features and a short rule."""
