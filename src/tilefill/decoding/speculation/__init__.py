"""Spare rows spent on guesses at the next tokens, which never change the text."""
