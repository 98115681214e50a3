"""Measures us beside lax and PyTorch. docs/performance.md has the method."""
