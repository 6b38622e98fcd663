"""The private names of PyTorch's, and the changes to it, that come before the device has loaded."""

# Importing it loads PyTorch's libraries.
NATIVE_MODULE = "torch._C"
