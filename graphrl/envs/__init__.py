"""Graph environments, their vector form, transforms and checks."""
