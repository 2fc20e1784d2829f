"""`deixis.export`: ONNX graphs with a parity check, or a directory for transformers."""
