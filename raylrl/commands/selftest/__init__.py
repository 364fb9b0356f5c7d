"""`raylrl selftest`: each part that depends on the hardware, against a plain computation, on a tiny model."""
