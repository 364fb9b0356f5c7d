"""Learn2Ask (arXiv 2510.25441): what to ask a patient next, and when to stop."""
