"""Choosing each contraction's plan by measuring it on this machine."""

from tensorkiln.tuning.search import tuned

__all__ = ["tuned"]
