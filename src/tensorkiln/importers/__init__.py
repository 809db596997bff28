"""Each way that a model arrives, turned into an `onnx_ir` graph."""

from tensorkiln.importers.onnx_file import ModelSource, load_model, signature_keys

__all__ = ["ModelSource", "load_model", "signature_keys"]
