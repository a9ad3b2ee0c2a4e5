"""What an env observes and does: graph, action and agent specs, and their parsed form."""
