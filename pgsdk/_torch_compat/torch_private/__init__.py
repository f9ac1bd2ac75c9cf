"""Thin accessors for torch's private API, which change with its versions. They hold no policy."""
