"""One small reader per dataset."""
