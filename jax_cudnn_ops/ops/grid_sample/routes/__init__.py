"""The ways to sample at a grid as a custom call."""
