"""Read and write users' tables: delimited text, workbooks, Parquet, Stata and SPSS."""
