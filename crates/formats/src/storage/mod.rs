//! Storage: what users configure, what a node reports, and what an operator can ask of it.

mod config;
pub mod identity;
mod mirror;
mod recovery;
mod status;

pub use config::{DataDisk, Encryption, StorageConfig, check};
pub use identity::Identity;
pub use mirror::{Added, HalfState, MirrorDisk, MirrorRequest, MirrorState, MirrorStatus, Scrub};
pub use recovery::{RecoveryError, RecoveryKey, WrappedKey};
pub use status::{DataDiskStatus, DiskReport, Shortage, StorageStatus, Usage, VolumeState};

use serde::{Deserialize, Serialize};

use crate::control::Power;
use crate::units::Span;

/// The longest that the weaker key slot lasts.
pub const LONGEST_RESEAL_SPAN: Span = Span::seconds(30 * 24 * 3600);

/// `disk` is the name of a data disk. Without it, the state volume is meant.
///
/// Unless a variant says otherwise, the reply is a string that tells the operator what was done.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StorageRequest {
    /// Replies with a list of [`DiskReport`]. The only request that changes and reveals nothing.
    Disks,
    /// Replies with a [`WrappedKey`], whether or not the volume is open.
    RecoveryKey {
        disk: Option<String>,
    },
    /// Opens a locked volume, and seals its key anew.
    Unlock {
        disk: Option<String>,
        key: RecoveryKey,
    },
    Reseal(Reseal),
    Mirror(MirrorRequest),
    /// Mends a file system that the check at boot would not mend unasked. Damaged files may be lost.
    Repair {
        disk: Option<String>,
    },
    /// Releases a node whose disk has turned up in another machine.
    Identity(Identity),
    /// Destroys the keys and the state, and with `disks` those of the data disks too. Replies, then shuts down.
    Reset {
        disks: bool,
        then: Power,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reseal {
    /// Adds a key slot that ignores PCR 7, for the next boot only.
    NextBoot { valid_for: Span },
    /// Also lets in images whose PCR policy is signed by this key, a PEM public key.
    AddPolicyKey { pem: String },
    /// Seals to this boot and this image's policy key alone. That drops the weaker slot, and locks out images
    /// with any other policy key.
    Finish,
}
