"""A training run as `olu.torch.Monitor` logs it: the format and the findings."""
