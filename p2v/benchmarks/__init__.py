"""Timing p2v, alone or beside plain PyTorch."""
