"""The private names of PyTorch's, and the changes to it, that only the checker needs."""
