"""Takes the operations of a program that was not written for this package."""
