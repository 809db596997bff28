"""The exceptions. Each message names the cause and, where there is one, the remedy."""


class Error(Exception):
    """The base of everything that Tensorkiln raises on purpose."""


class ModelError(Error):
    """The model, or an option that describes it, is not valid."""


class UnsupportedError(Error):
    """The model is valid, but uses something that cannot be compiled."""


class InputError(Error):
    """The values given to a model do not fit it."""


class ToolchainError(Error):
    """No C compiler was found, it failed, or its result cannot run here."""


class BudgetError(Error):
    """The model cannot be made to fit its RAM or flash, or to meet its floor of accuracy."""
