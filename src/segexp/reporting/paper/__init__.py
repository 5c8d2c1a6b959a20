"""What goes into a paper unedited: the main table, a figure of slices, and the methods."""
