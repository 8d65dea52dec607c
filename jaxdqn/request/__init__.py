"""What was asked for: settings, seeds and a sweep."""
