"""What the book needs beyond its chapters: the exporter, figures and recorded runs."""
