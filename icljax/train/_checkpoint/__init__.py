"""Saving a run, and making sure that what resumes is the same run."""
