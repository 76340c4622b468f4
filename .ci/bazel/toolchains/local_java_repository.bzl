"""Stands in for a file of rules_java."""

def local_java_repository(**_kwargs):
    pass
