"""The way in. Data goes through these stages once, in this order, and no stage undoes an earlier one.

List   files/listing.py   a source -> an entry per file, with its class and split
Read   files/reading.py   a file -> named columns, faces, and what its format states
Clean  files/cleaning.py  those -> a cloud, and the way back to the file's coordinates
Keep   keeping.py         clouds -> a store; naming.py finds the store that a name or path means
Join   joining.py         classes and splits, with no shape on both sides; splits.py picks a run's share
View   views.py           a batch -> the model's input
"""
