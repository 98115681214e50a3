"""lax's convolution and pooling equations, read as Problems."""
