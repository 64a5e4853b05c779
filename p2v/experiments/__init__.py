"""What a command runs: stages, studies and their tables."""
