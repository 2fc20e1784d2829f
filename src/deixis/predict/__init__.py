"""From an image and a prompt to `Detections`."""
