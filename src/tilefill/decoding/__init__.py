"""Policies that decide which rows to run. They know no back end, weight or family."""
