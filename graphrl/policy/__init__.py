"""The networks: a ``Policy`` on tensors, and the TensorDict modules around it."""
