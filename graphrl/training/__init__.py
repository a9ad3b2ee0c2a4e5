"""One training loop, its algorithms, run folders and evaluation."""
