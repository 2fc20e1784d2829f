"""An evaluation or a comparison as one HTML page, with no script and no other file."""
