"""SAM 3 (arXiv 2511.16719), through transformers' Sam3Model."""
