"""Neural networks that estimators are built from."""
