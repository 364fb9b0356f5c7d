"""`raylrl selftest` runs each part that depends on the hardware on a tiny model, and compares it with plain code."""
