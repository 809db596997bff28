"""Tensorkiln compiles neural networks to plain C."""
