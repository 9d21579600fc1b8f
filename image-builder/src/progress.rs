//! How a build tells its caller what it is doing.

pub trait Progress: Sync {
    /// A new step begins, and the one before it has ended. `bytes` is its size, where that is known.
    fn step(&self, name: &str, bytes: Option<u64>);
    /// So many more bytes of the step are done. Called from any thread.
    fn advance(&self, bytes: u64);
    /// Something that the user should know, though the work goes on.
    fn warn(&self, message: &str);
}

pub struct Silent;

impl Progress for Silent {
    fn step(&self, _: &str, _: Option<u64>) {}
    fn advance(&self, _: u64) {}
    fn warn(&self, _: &str) {}
}
