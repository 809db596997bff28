"""Building generated C on this machine, and calling it."""

from tensorkiln.runtime.model import Model

__all__ = ["Model"]
