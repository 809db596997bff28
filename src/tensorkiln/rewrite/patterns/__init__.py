"""The built-in patterns, one family to a module."""
