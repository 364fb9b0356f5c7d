"""RLAIF, after Atropos: a pairwise judge steers the policy toward a style that is given in plain words."""
