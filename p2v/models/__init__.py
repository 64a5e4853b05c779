"""The networks, as ordinary modules that read like the paper. Change them freely."""
