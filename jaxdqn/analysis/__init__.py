"""From run directories to tables, figures, scores and GIFs."""
