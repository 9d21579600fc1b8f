//! What a node reports about a mirrored volume, and what an operator can ask of one.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::disk::DiskInfo;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MirrorState {
    Synced,
    /// It has two disks, and one is being copied to the other.
    Syncing,
    #[default]
    Degraded,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HalfState {
    InSync,
    Syncing,
    /// It is in the machine, and is not used.
    Failed,
    /// It has writes that the other lacks, and lacks some of the other's.
    Diverged,
    #[default]
    Missing,
}

impl MirrorState {
    pub const ALL: [Self; 3] = [Self::Synced, Self::Syncing, Self::Degraded];
}

impl fmt::Display for MirrorState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_ascii_lowercase())
    }
}

impl fmt::Display for HalfState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&if *self == Self::InSync {
            "in sync".into()
        } else {
            format!("{self:?}").to_ascii_lowercase()
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MirrorDisk {
    /// The kernel's name, or the last that it had.
    pub name: String,
    pub serial: Option<String>,
    pub model: Option<String>,
    pub state: HalfState,
}

impl MirrorDisk {
    pub fn new(disk: &DiskInfo, state: HalfState) -> Self {
        Self { name: disk.name.clone(), serial: disk.serial.clone(), model: disk.model.clone(), state }
    }

    /// What a command calls it.
    pub fn label(&self) -> &str {
        self.serial.as_ref().unwrap_or(&self.name)
    }
}

/// "serial S123", or the kernel's name for a disk that has none.
impl fmt::Display for MirrorDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.serial.is_some() { "serial " } else { "" }, self.label())
    }
}

/// The result of reading both disks in full.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scrub {
    /// In seconds since 1970.
    pub finished: u64,
    /// Where the halves differ. Free space can, after a trim.
    pub mismatched_bytes: u64,
    /// What was wrong with the root slots and the ESPs.
    pub findings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MirrorStatus {
    pub state: MirrorState,
    pub disks: Vec<MirrorDisk>,
    /// Of the copy, while it is syncing.
    pub percent: Option<u8>,
    /// While it is degraded: why, and what to do.
    pub cause: Option<String>,
    /// Of a scrub that is running.
    pub scrub_percent: Option<u8>,
    pub last_scrub: Option<Scrub>,
}

/// "syncing 12%: serial A in sync, serial B syncing"
impl fmt::Display for MirrorStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.state)?;
        self.percent.iter().try_for_each(|percent| write!(f, " {percent}%"))?;
        let disks: Vec<_> = self.disks.iter().map(|disk| format!("{disk} {}", disk.state)).collect();
        if disks.is_empty() { Ok(()) } else { write!(f, ": {}", disks.join(", ")) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Added {
    pub message: String,
    /// The volume is copied from the next boot on. Otherwise that has begun.
    pub needs_reboot: bool,
}

/// `disk` is a disk's serial number, WWN or kernel name. `volume` is a data disk's name; without it, the system disk is
/// meant.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MirrorRequest {
    /// Makes `disk` the second half. Replies with [`Added`].
    Add { volume: Option<String>, disk: String, wipe: bool },
    /// Of halves that differ, keeps `disk` and gives the other up.
    Keep { disk: String },
    /// Starts a scrub now.
    Scrub { volume: Option<String> },
}
