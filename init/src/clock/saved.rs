//! The last time that the node knew, kept for a boot whose hardware clock has lost it.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::system::SECOND;
use crate::files;

pub const PATH: &str = "/var/lib/ashlar/clock.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    /// Since 1970.
    seconds: u64,
}

pub fn read(path: &Path) -> Result<Option<i128>> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    let saved: Saved = serde_json::from_slice(&bytes).with_context(|| path.display().to_string())?;
    Ok(Some(i128::from(saved.seconds) * SECOND))
}

pub fn write(path: &Path, time: i128) -> Result<()> {
    let saved = Saved { format: FORMAT, seconds: (time / SECOND).try_into()? };
    files::replace(path, &serde_json::to_vec(&saved)?, 0o644)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_time_is_read_back_also_from_a_newer_version() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lib/clock.json");
        assert_eq!(read(&path).unwrap(), None);
        write(&path, 7 * SECOND + 5).unwrap();
        assert_eq!(read(&path).unwrap(), Some(7 * SECOND));
        std::fs::write(&path, r#"{"format": 2, "seconds": 9, "drift": 1}"#).unwrap();
        assert_eq!(read(&path).unwrap(), Some(9 * SECOND));
    }
}
