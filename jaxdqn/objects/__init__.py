"""Python objects as data: importable names, literal values, digests of contents, and dotted keys into tables."""
