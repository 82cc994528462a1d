"""Reports for the terminal, as CSV files and as HTML pages."""
