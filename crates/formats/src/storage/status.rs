//! What a node reports about its disks and volumes.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{DataDisk, MirrorStatus};
use crate::disk::{Contents, DiskInfo};
use crate::units::{ByteSize, MIB};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VolumeState {
    #[default]
    Opening,
    Mounted,
    /// Encrypted, and waiting for the recovery key.
    Locked,
    Failed,
}

impl fmt::Display for VolumeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_ascii_lowercase())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StorageStatus {
    /// Of the volume at /var.
    pub state: VolumeState,
    pub encrypted: bool,
    /// /var is in memory, and is lost at the next boot.
    pub in_memory: bool,
    /// Why the volume is locked or has failed, and what to do.
    pub cause: Option<String>,
    /// Sentences for the operator: no TPM, a weak seal, a full volume.
    pub warnings: Vec<String>,
    pub usage: Option<Usage>,
    /// While there is a weaker key slot: when it expires, in seconds since 1970.
    pub weak_slot_expires: Option<u64>,
    /// Fingerprints of the PCR policy keys whose images can open the volume.
    pub policy_keys: Vec<String>,
    pub disks: BTreeMap<String, DataDiskStatus>,
    /// Of the system disk, if it is mirrored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<MirrorStatus>,
    /// Of the data disks that are, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub disk_mirrors: BTreeMap<String, MirrorStatus>,
}

impl StorageStatus {
    /// Of a data disk, or without a name of the system disk.
    pub fn mirror_of(&self, volume: Option<&str>) -> Option<&MirrorStatus> {
        volume.map_or(self.mirror.as_ref(), |name| self.disk_mirrors.get(name))
    }

    /// Each with the name of its data disk, or with none for the system disk's.
    pub fn mirrors(&self) -> impl Iterator<Item = (Option<&str>, &MirrorStatus)> {
        let of_disks = self.disk_mirrors.iter().map(|(name, mirror)| (Some(name.as_str()), mirror));
        self.mirror.iter().map(|mirror| (None, mirror)).chain(of_disks)
    }

    pub fn has_mirror(&self) -> bool {
        self.mirrors().next().is_some()
    }

    /// The first of `disks` that services must wait for, or they would write to the folder beneath it.
    pub fn awaited<'a>(&self, disks: &'a [DataDisk]) -> Option<&'a DataDisk> {
        disks.iter().find(|disk| {
            let status = self.disks.get(&disk.name).filter(|status| status.mount == disk.mount_point());
            match status.map_or(VolumeState::Opening, |status| status.state) {
                _ if status.is_some_and(|status| status.stops_services) => true,
                VolumeState::Opening => true,
                VolumeState::Mounted => false,
                VolumeState::Locked | VolumeState::Failed => !disk.optional,
            }
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DataDiskStatus {
    pub state: VolumeState,
    pub encrypted: bool,
    /// The kernel's name for the disk.
    pub device: Option<String>,
    pub mount: PathBuf,
    pub cause: Option<String>,
    pub usage: Option<Usage>,
    /// No service may run: the disk was lost under them, or their files are being moved onto it.
    pub stops_services: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Shortage {
    Blocks,
    Inodes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub bytes: u64,
    /// What a service can still write.
    pub free_bytes: u64,
    pub inodes: u64,
    pub free_inodes: u64,
    /// What the volume has run out of, or nearly.
    pub full: Option<Shortage>,
}

impl Usage {
    pub fn new(bytes: u64, free_bytes: u64, inodes: u64, free_inodes: u64) -> Self {
        let full = if free_bytes < (bytes / 100).min(64 * MIB) {
            Some(Shortage::Blocks)
        } else if free_inodes < (inodes / 100).min(1024) {
            Some(Shortage::Inodes)
        } else {
            None
        };
        Self { bytes, free_bytes, inodes, free_inodes, full }
    }
}

/// "1.2 GiB free of 20 GiB"
impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} free of {}", ByteSize(self.free_bytes), ByteSize(self.bytes))?;
        f.write_str(match self.full {
            Some(Shortage::Blocks) => " (full)",
            Some(Shortage::Inodes) => " (full: out of inodes)",
            None => "",
        })
    }
}

/// A line of `ashlar node disks`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiskReport {
    #[serde(flatten)]
    pub disk: DiskInfo,
    /// None if it cannot be read, or has no medium.
    pub contents: Option<Contents>,
    /// "system", or the name of the data disk that it is.
    pub used_as: Option<String>,
}
