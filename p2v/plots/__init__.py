"""Pictures, through matplotlib from the `plot` extra. No display is needed."""
