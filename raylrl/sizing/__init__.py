"""How much memory each role needs, and the settings under which all fit. From the models' configs alone."""
