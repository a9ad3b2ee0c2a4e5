"""GNN encoders, and the TensorDict modules that act and evaluate with them."""
