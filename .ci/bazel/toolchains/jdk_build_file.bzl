"""Stands in for a file of rules_java."""

JDK_BUILD_TEMPLATE = ""
