"""Exports a saved policy as ONNX."""
