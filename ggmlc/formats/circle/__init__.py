"""Samsung ONE's Circle format."""
