"""From images and text to network inputs."""
