"""Present results as terminal tables, sentences, plots and HTML."""
