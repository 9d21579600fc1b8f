//! Turns [`Contents`] into signed files.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::contents::{Contents, Format};
use crate::keys::Keys;
use crate::progress::Progress;

/// Gives the files that it wrote.
pub fn assemble(
    _: &Contents,
    _: &Keys,
    _: &[Format],
    _out_dir: &Path,
    _: &dyn Progress,
) -> Result<Vec<PathBuf>> {
    bail!("images cannot be assembled yet")
}
