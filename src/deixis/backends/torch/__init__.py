"""Operations on PyTorch and oneDNN."""
