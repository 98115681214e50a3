"""Choosing among the routes' candidates, and remembering the choice."""
