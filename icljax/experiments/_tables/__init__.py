"""The scikit-learn estimators on real tables."""
