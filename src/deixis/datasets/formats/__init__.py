"""One module per format, with its reader and, for some formats, its writer."""
