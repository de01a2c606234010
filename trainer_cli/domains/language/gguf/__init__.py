"""Exporting a language model as a GGUF file, for llama.cpp."""
