"""Using a saved run: as a policy, an ONNX file, a video or a plot."""
