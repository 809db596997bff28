from pathlib import Path

from lite_files import classifier

Path("model.tflite").write_bytes(classifier())
