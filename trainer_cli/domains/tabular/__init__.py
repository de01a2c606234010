"""Tables of numbers, dates, categories, text and images."""
