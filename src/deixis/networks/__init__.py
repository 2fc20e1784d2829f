"""The four networks, each a thin arrangement of the blocks in `deixis.nn`."""
