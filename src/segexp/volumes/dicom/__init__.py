"""DICOM, through pydicom: series as scans, and RTSTRUCT and SEG as their labels."""
