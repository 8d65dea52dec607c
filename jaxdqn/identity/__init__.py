"""What decides whether two experiments are the same: their settings, their code and their policies' values."""
