"""Chains of layers under `optimize`, beside lax and PyTorch."""
