"""Adapters for other libraries. Each library is an optional extra, imported only when it is used."""
