"""Statistics, tables, figures and pages. Reads run files and imports no torch."""
