"""The base of an algorithm, and a file for each of ours."""
