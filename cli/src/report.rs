//! Errors and progress, on stderr.

pub fn error(error: &anyhow::Error) {
    eprintln!("error: {error:#}");
}
