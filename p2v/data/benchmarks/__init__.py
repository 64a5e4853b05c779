"""The published data sets and models: what they are, where they come from, and how they are laid out."""
