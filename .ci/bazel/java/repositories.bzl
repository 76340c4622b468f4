"""Stands in for rules_java, which Bazel loads at start-up. No target here is Java."""

def rules_java_dependencies():
    pass

def rules_java_toolchains():
    pass
