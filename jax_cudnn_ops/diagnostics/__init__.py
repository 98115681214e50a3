"""Tells users what the package does on their machine and for their model."""
