//! The keys of a project.
