"""From files to clean clouds: list, read, clean. Nothing here imports torch."""
