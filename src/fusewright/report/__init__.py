"""`explain`, reports, their pages, and profiles."""
