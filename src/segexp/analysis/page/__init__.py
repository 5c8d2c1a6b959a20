"""An analysis as one page, with its tables and figures as files."""
