//! A folder with a manifest.
