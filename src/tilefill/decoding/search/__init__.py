"""Spare rows spent on other answers: best-of-N and beams."""
