"""What every other package may import."""

VERSION = "0.1.0"
CANN_VERSION = "9.1.0"  # the release that SoftNPU acts as
