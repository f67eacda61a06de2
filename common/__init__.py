"""What the API and the workers agree on."""

VERSION = "0.1.0"
