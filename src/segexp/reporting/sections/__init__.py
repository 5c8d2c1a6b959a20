"""The sections of the page of a study. Each adds its tables and figures, where they apply."""
