//! The update file, and what init and the role manager say to each other about it.
//!
//! ```text
//! | magic | header's length | signed header | root, with its verity tree | UKI | boot loader |
//! ```
//!
//! The tree's lowest level lists every block of the root by its hash, so it is the index. After the header, the
//! file is laid out just as it is written to the inactive slot.

mod version;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::version::{compare_versions, version_numbers};
use crate::channel::ChannelStatus;
use crate::release::Blob;
use crate::signed::{self, Document, Envelope, PublicKey};
use crate::units::{MIB, Span, as_u32, as_usize};
use crate::verity::{BLOCK_SIZE, Root};

pub const FORMAT: u32 = 1;
pub const MAGIC: &[u8; 8] = b"ASHLARUP";
/// The most that is read or sent at once.
pub const PIECE_SIZE: u64 = MIB;
const LARGEST_BOOT_FILE: u64 = 200 * MIB;
const PREFIX_SIZE: u64 = MAGIC.len() as u64 + 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub name: String,
    pub version: String,
    /// The version of Kubernetes in it, if there is one and it is known.
    pub kubernetes: Option<String>,
    pub root: Root,
    /// Of the bytes at [`Self::index_place`].
    pub index: Blob,
    pub uki: Blob,
    /// The UKI again, as [`pieces`] cuts it.
    pub uki_pieces: Vec<Blob>,
    pub loader: Blob,
    /// None in an update from the first release, which did not say.
    #[serde(default)]
    pub offers: Option<Offers>,
}

/// What a node must know of a version to tell whether it can live with it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offers {
    pub owners: Vec<PublicKey>,
    /// Each with the names of its services.
    pub roles: BTreeMap<String, BTreeSet<String>>,
    pub layers: BTreeSet<String>,
    /// It can run from mirrored disks.
    pub mirrors: bool,
    /// The version of etcd, if there is one and it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd: Option<String>,
}

/// What a version on trial must show to be kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub health_timeout: Span,
    /// Services and links that need not work.
    pub accept_unhealthy: BTreeSet<String>,
    /// The key of the client that must get through again. None for a staged version, which no one waits for.
    pub sender: Option<PublicKey>,
    /// It came from the node's channel, which it must then reach too.
    pub from_channel: bool,
}

/// Who has been in touch with the node in this boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contact {
    /// The role manager has called its own API.
    Itself,
    Client(PublicKey),
    /// A curator serves it, in a cluster that has one on another machine.
    Cluster,
    /// It has fetched its channel's file, and could obey it.
    Channel,
}

impl Document for Header {
    const PURPOSE: &'static str = "update";
}

/// The places are counted from the header's end, and so from a slot's start.
impl Header {
    /// The tree below its top block.
    pub fn index_place(&self) -> Range<u64> {
        self.root.top_block_offset() + BLOCK_SIZE..self.root.size()
    }

    pub fn uki_place(&self) -> Range<u64> {
        self.root.size()..self.root.size() + self.uki.size
    }

    pub fn loader_place(&self) -> Range<u64> {
        self.uki_place().end..self.uki_place().end + self.loader.size
    }

    pub fn check(&self) -> Result<(), String> {
        if self.format != FORMAT {
            return Err(format!(
                "it is in format {}, and this version reads {FORMAT}; update to a version between first",
                self.format
            ));
        }
        let is_sound = self.root.is_plausible()
            && !self.index_place().is_empty()
            && self.uki.size.max(self.loader.size) <= LARGEST_BOOT_FILE
            && self.uki_pieces.iter().all(|piece| piece.size <= PIECE_SIZE)
            && self.uki_pieces.iter().map(|piece| piece.size).sum::<u64>() == self.uki.size;
        if is_sound { Ok(()) } else { Err("its header gives sizes that no build makes".into()) }
    }
}

/// All that comes before the root.
pub fn file_start(header: &Envelope) -> Vec<u8> {
    let header = header.to_bytes();
    [&MAGIC[..], &as_u32(header.len()).to_le_bytes(), &header].concat()
}

/// The unchecked header of a file of `size` bytes, and where it ends.
pub fn read_header(
    size: u64,
    mut read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
) -> io::Result<(Envelope, u64)> {
    let prefix = if size < PREFIX_SIZE { Vec::new() } else { read(0..PREFIX_SIZE)? };
    let length =
        prefix.strip_prefix(MAGIC).and_then(|length| Some(u32::from_le_bytes(length.try_into().ok()?)));
    let length = length.filter(|length| (1..=signed::MAX_SIZE).contains(&(*length as usize)));
    let length = length.ok_or_else(|| {
        io::Error::other("it is not an update; make one with `ashlar build --format update`")
    })?;
    let end = PREFIX_SIZE + u64::from(length);
    if end > size {
        return Err(io::Error::other("it is cut short; copy it again"));
    }
    Ok((Envelope::parse(&read(PREFIX_SIZE..end)?).map_err(io::Error::other)?, end))
}

pub fn read_range(file: &impl FileExt, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; as_usize(range.end.saturating_sub(range.start))];
    file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
}

/// `range` in steps of at most [`PIECE_SIZE`].
pub fn steps(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range.step_by(as_usize(PIECE_SIZE)).map(move |start| start..end.min(start + PIECE_SIZE))
}

pub fn hash_range(file: &impl FileExt, range: Range<u64>) -> io::Result<Blob> {
    let hash = steps(range.clone())
        .try_fold(Sha256::new(), |hash, step| io::Result::Ok(hash.chain_update(read_range(file, step)?)))?;
    Ok(Blob { size: range.end - range.start, sha256: hash.finalize().into() })
}

/// Cuts a UKI where each of its sections begins, so that a section that has only moved gives the same pieces.
/// Released nodes cut their running UKI by this rule, so it must not change.
pub fn pieces(section_offsets: &[u64], size: u64) -> Vec<Range<u64>> {
    let mut cuts = vec![0, size];
    cuts.extend(section_offsets.iter().filter(|offset| **offset < size));
    cuts.sort_unstable();
    cuts.windows(2).flat_map(|pair| steps(pair[0]..pair[1])).collect()
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UpdateRequest {
    /// Replies with the [`Places`], unless the node cannot be updated now. Writes nothing.
    Look,
    /// Gives up whatever the inactive slot holds, so that it may be written. Replies with null.
    Clear,
    /// Has what is in the inactive slot tried at the next boot. Replies with the attempt's number.
    Activate { header: Box<Header>, terms: Terms },
    /// Drops the staged version and nothing else. Replies with its name, or null if there was none.
    Unstage,
    /// Drops a staged version, gives up one on trial, or has the previous one tried. Replies with a [`Rollback`].
    RollBack(Terms),
    /// Replies with null.
    Reached(Contact),
    /// Whether a curator serves this node now. Replies with null.
    InCluster(bool),
    /// For the status. None if the node has no channel. Replies with null.
    Checked(Option<ChannelStatus>),
    /// Reseals the state volume for the running version's shim, and then puts that on the ESP. Replies with null.
    ReplaceShim {
        measurements: crate::shim::Measurements,
        /// The old shim will still start, and open the volume, once the new one has run.
        can_return: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Places {
    pub esp: PathBuf,
    pub running_slot: PathBuf,
    pub running_root: Root,
    /// On the ESP, as is the next.
    pub running_uki: String,
    pub previous_uki: Option<String>,
    pub idle_slot: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rollback {
    pub version: String,
    /// The attempt whose outcome a reboot will bring. None if a staged version was dropped.
    pub number: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UpdateStatus {
    /// The version that the next boot will try.
    pub staged: Option<String>,
    /// While the running version is on trial: what it must still show.
    pub on_trial: Option<String>,
    /// The attempt that is staged or on trial.
    pub number: Option<u64>,
    /// What a rollback would go to.
    pub previous: Option<String>,
    pub last: Option<Outcome>,
    pub in_cluster: bool,
    /// The running version is known not to be on trial.
    pub settled: bool,
    pub channel: Option<ChannelStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    /// Counts the node's attempts.
    pub number: u64,
    pub version: String,
    /// Why the node went back. None if it kept the version.
    pub failure: Option<String>,
    /// The end of the failed boot's log, if that boot could save it.
    pub log: Vec<String>,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn pieces_cover_any_file_once(offsets in prop::collection::vec(prop_oneof![Just(0), 0..6 * MIB], 0..12), size in 0..5 * MIB) {
            let mut next = 0;
            for piece in pieces(&offsets, size) {
                prop_assert!(piece.start == next && (1..=PIECE_SIZE).contains(&(piece.end - piece.start)));
                next = piece.end;
            }
            prop_assert_eq!(next, size);
        }

        #[test]
        fn a_header_is_never_read_past_the_files_end(rest in prop::collection::vec(0..4u8, 0..12)) {
            let file = [&MAGIC[..], &rest].concat();
            let read = |range: Range<u64>| Ok(file[as_usize(range.start)..as_usize(range.end)].to_vec());
            prop_assert!(read_header(file.len() as u64, read).is_err());
        }
    }
}
