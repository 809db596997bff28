"""A model's interface, costs and unsupported nodes, as data and as an HTML page."""

from tensorkiln.tools.inspect.inspection import (
    Inspection,
    add_profile,
    add_quantization_error,
    inspect,
)
from tensorkiln.tools.inspect.page import write_page

__all__ = ["Inspection", "add_profile", "add_quantization_error", "inspect", "write_page"]
