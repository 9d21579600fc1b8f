//! The firmware remembers which half of a mirror runs alone. Every call blocks.
//!
//! A half that was away cannot tell that from its own disk. Without this, it would bring back old data if it
//! turned up alone.

use std::path::Path;

use anyhow::Result;

use super::half::Half;
use crate::efi;
use crate::storage::flags::VENDOR;

/// One for each volume, so that a new installation takes the old one's place.
fn variable(half: &Half) -> String {
    format!("AshlarMirror{}-{}", half.partition.number, half.partition.name)
}

fn value(half: &Half) -> Vec<u8> {
    [half.id(), half.partition.guid].map(uuid::Uuid::into_bytes).concat()
}

fn read(half: &Half) -> Option<Vec<u8>> {
    efi::read(VENDOR, &variable(half)).ok().flatten()
}

/// Whether another half of the same mirror has run alone in this machine, and has not been copied since.
pub fn was_without(half: &Half) -> bool {
    read(half).is_some_and(|last| last.starts_with(half.id().as_bytes()) && last != value(half))
}

/// Writes only what differs.
pub fn set(half: &Half, is_alone: bool) -> Result<()> {
    match (read(half), is_alone) {
        _ if !Path::new("/sys/firmware/efi").exists() => Ok(()),
        (Some(_), false) => efi::delete(VENDOR, &variable(half)),
        (last, true) if last != Some(value(half)) => efi::write(VENDOR, &variable(half), &value(half)),
        _ => Ok(()),
    }
}
