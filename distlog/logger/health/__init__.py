"""Diagnoses, as functions of plain data and a clock."""
