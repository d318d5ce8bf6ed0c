"""Whole transformers models on lowbit's layers. Only this package needs transformers."""
