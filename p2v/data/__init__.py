"""From downloads and files to batches. Only `batches` and `augment` import torch."""
