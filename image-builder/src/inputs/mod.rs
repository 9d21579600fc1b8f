//! Fetches and chooses files.
