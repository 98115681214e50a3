"""Chooses among candidates, and remembers the choice. It knows no operation or route by name."""
