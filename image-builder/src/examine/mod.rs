//! Reads built images back.
