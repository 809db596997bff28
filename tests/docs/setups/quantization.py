import numpy as np

from docs.fragments import save_classifier
from harness import floats

save_classifier("model.onnx")
clips = floats(40, 8)
np.savez("samples.npz", input=clips)
np.savez("test.npz", input=floats(60, 8), y=np.arange(60) % 4)
