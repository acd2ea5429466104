"""Find the personal data of a dialog, and replace it by surrogates.

All modules but `values` are slow to import, so import them where they are used.
"""
