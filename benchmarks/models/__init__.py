"""Whole Flax models."""
