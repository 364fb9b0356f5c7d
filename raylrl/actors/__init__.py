"""What Ray actors host: engines, scorers and remote models."""
