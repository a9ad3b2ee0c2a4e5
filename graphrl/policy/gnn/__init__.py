"""The default GNN and its layers."""
