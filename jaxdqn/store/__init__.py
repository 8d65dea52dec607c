"""What is on disk, and its migrations. It knows arrays and tables, not devices."""
