"""From a model of whole signals to one that takes them a block at a time.

The model is lowered for one long signal. Each tensor with a time axis is then a stage, which every
call extends by some steps. Its formula stays as it is, and only its time index is shifted.
"""

from tensorkiln.lower.streaming.model import streamed

__all__ = ["streamed"]
