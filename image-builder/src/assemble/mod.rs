//! Writes the output files.
