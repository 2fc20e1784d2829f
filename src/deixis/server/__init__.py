"""One model behind an HTTP API and a web page."""
