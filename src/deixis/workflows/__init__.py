"""Jobs over whole datasets."""
