//! Reads back what a build wrote: [`inspect`] shows what it claims, and [`verify`] checks the claims.
//!
//! The file may be damaged or hostile. It is never written to, and no key in it is trusted.

mod diff;
mod image;
mod inspect;
mod verify;

pub(crate) use diff::changes;
pub use diff::{Change, Difference, diff};
pub use image::Kind;
pub use inspect::{Report, Usage, inspect};
pub use verify::{Check, Outcome, Trusted, verify};
