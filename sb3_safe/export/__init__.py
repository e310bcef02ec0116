"""Export of the deterministic policy to ONNX. Only ``exporter`` imports the packages of the ``export`` extra."""
