"""The one path of data: from a keyspace, an archive or a dump, into a keyspace, an archive or a comparison.

A source gives `KeyPage`s of small keys, and a `WholeKey` for each of the others. A sink takes both.
"""
