"""TorchRL transforms for graphs and agents."""
