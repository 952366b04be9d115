"""Tables for a paper: cells as rows and methods as columns, in LaTeX, Word, Markdown or a spreadsheet."""
