//! A sanitizer for GPU memory.
