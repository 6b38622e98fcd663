"""The entries that do not agree with the CPU, each with its reason."""

# Their values are undefined, so only shapes and dtypes are compared.
UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}

# Their second and third results are float32, as on the card, so those are held against float64. In
# evaluation the CPU leaves them empty, and test_norms.py checks ours.
FLOAT32_STATISTICS = {
    "native_layer_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
}

# Held against float64: the CPU leaves a rounding error in a gradient that is exactly zero.
EXACT_BACKWARD = {"native_layer_norm", "nn.functional.layer_norm"}

_HALF_CHAIN = "over several steps in a half type, a few samples round less luckily than on the CPU"

# (entry, direction): reason
EXCEPTIONS = {
    ("cov", "backward"): "a gradient that cancels to zero is left with other rounding errors",
    ("masked.logsumexp", "backward"): _HALF_CHAIN,
    ("nn.Transformer", "backward"): _HALF_CHAIN,
    ("nn.TransformerEncoder", "backward"): _HALF_CHAIN,
    ("nn.TransformerEncoderLayer", "backward"): _HALF_CHAIN,
    ("nn.TransformerDecoderLayer", "backward"): _HALF_CHAIN,
}
