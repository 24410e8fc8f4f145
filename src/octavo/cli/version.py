"""The release number. The build reads it here too, and it is known without installing."""

__version__ = "0.1.0"
