"""Recording of decoder internals."""
