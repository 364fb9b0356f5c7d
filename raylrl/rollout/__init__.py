"""Running task code against pools of actors."""
