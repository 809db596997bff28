from docs.fragments import save_classifier

save_classifier("model.onnx")
