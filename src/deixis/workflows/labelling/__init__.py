"""`deixis.label`: from images, videos and a prompt to a model-labelled dataset."""
