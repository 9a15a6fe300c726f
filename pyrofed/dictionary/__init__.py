"""The data dictionary: what each column may hold, agreed before anyone looks at a row.

`entries.py` has the kinds of column, and `coding.py` checks a client's table against them.
`inference.py` finds entries where none are declared, and `units.py` compares clients' scales.
"""
