"""GP posteriors as weights."""
