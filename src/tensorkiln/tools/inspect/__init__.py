"""What a model needs and costs, and why it does not compile: as data, and as a page."""

from tensorkiln.tools.inspect.inspection import Inspection, inspect
from tensorkiln.tools.inspect.measurements import add_profile, add_quantization_error
from tensorkiln.tools.inspect.page import write_page

__all__ = ["Inspection", "add_profile", "add_quantization_error", "inspect", "write_page"]
