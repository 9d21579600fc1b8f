//! The superblock and the write-intent bitmap of Linux's RAID 1, as linux/raid/md_p.h and md-bitmap.h lay them out.
//!
//! ```text
//! partition | volume                                   | … | bitmap | superblock |
//!                                                      └──────── RESERVE ────────┘
//! ```
//!
//! This is metadata 1.0, which lies behind the data. So a volume becomes a mirror's half without a byte of it moving.
//! Nothing in a superblock is authenticated, and one that names another level or geometry is not read.

mod verdict;

use std::io::{self, Read, Seek, Write};

use ashlar_formats::units::{KIB, MIB, as_usize};
use uuid::Uuid;

pub use self::verdict::{Verdict, judge};
use crate::{Partition, read_at, write_at};

/// What a partition gains as a half. Every layout leaves this much between its last partition and the backup GPT.
pub const RESERVE: u64 = 512 * KIB;

const MAGIC: u32 = 0xa92b_4efc;
const SIZE: usize = 4096;
const ROLES: usize = 256;
const CHECKSUM: usize = 216;
const MOST_ROLES: usize = (SIZE - ROLES) / 2;
const SPARE: u16 = 0xffff;

const FEATURE_BITMAP_OFFSET: u32 = 1;
const FEATURE_RECOVERY_OFFSET: u32 = 2;
const FEATURE_RECOVERY_BITMAP: u32 = 128;

const BITMAP_MAGIC: u32 = 0x6d74_6962;
/// The bitmap begins this many sectors before the superblock.
const BITMAP_SECTORS: u32 = 256;
const BITMAP_HEADER: usize = 256;
const LEAST_CHUNK: u64 = 64 * MIB;
const MOST_CHUNKS: u64 = 1 << 19;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub array: Uuid,
    pub device: Uuid,
    name: [u8; 32],
    /// In seconds since 1970.
    created: u64,
    /// The half's place in `roles`. No number is given twice, so a disk is never taken for the one that replaced it.
    number: u32,
    /// By number: the slot of each half that was in the array when this was last written.
    roles: Vec<u16>,
    /// Counts the array's changes of state.
    pub events: u64,
    /// It is being filled from the other half.
    is_recovering: bool,
    /// The halves may differ where nothing has been written yet.
    needs_resync: bool,
}

/// The bytes of a half's partition that are the volume's.
pub fn volume_size(half: &Partition) -> u64 {
    half.size.saturating_sub(RESERVE)
}

/// From the partition's start.
fn offset(half: &Partition) -> u64 {
    half.size.saturating_sub(8 * KIB) / (4 * KIB) * (4 * KIB)
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

/// Of a superblock that ends with its last role.
fn checksum(bytes: &[u8]) -> u32 {
    let words = bytes.chunks(4).enumerate().filter(|(index, _)| *index != CHECKSUM / 4);
    let sum: u64 = words.map(|(_, word)| number(word)).sum();
    u32::try_from(((sum & 0xffff_ffff) + (sum >> 32)) & 0xffff_ffff).unwrap_or_default()
}

impl Superblock {
    /// For a volume that exists: the one half of a new array.
    pub fn first(array: Uuid, device: Uuid, name: &str, created: u64) -> Self {
        let mut padded = [0; 32];
        padded.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
        Self {
            array,
            device,
            name: padded,
            created,
            number: 0,
            roles: vec![0, SPARE],
            events: 1,
            is_recovering: false,
            needs_resync: false,
        }
    }

    /// For a volume that is yet to be made. Either half is whole from the start.
    pub fn pair(array: Uuid, devices: [Uuid; 2], name: &str, created: u64) -> [Self; 2] {
        let first =
            Self { roles: vec![0, 1], needs_resync: true, ..Self::first(array, devices[0], name, created) };
        [first.clone(), Self { device: devices[1], number: 1, ..first }]
    }

    /// For a disk that holds nothing of worth, and is to be filled from this half.
    pub fn spare(&self, device: Uuid) -> Self {
        Self {
            device,
            number: u32::try_from(self.roles.len()).unwrap_or(u32::MAX),
            roles: vec![SPARE; self.roles.len() + 1],
            events: 0,
            is_recovering: false,
            needs_resync: false,
            ..self.clone()
        }
    }

    fn has_slot_for(&self, number: u32) -> bool {
        self.roles.get(number as usize).is_some_and(|role| *role < 2)
    }

    /// Whether it holds a whole volume, however old.
    pub fn is_complete(&self) -> bool {
        self.has_slot_for(self.number) && !self.is_recovering
    }

    /// Whether `other` was in the array when this half was last written to.
    pub fn counts(&self, other: &Self) -> bool {
        self.number != other.number && self.has_slot_for(other.number)
    }

    /// Whether any other half was.
    pub fn has_partner(&self) -> bool {
        self.roles.iter().filter(|role| **role < 2).count() > 1
    }

    /// Whether both have every write. A power cut can fall between the two writes of one event.
    pub fn is_level_with(&self, other: &Self) -> bool {
        self.counts(other) && other.counts(self) && self.events.abs_diff(other.events) <= 1
    }

    /// Whether it can be overwritten from `other` without losing a write.
    pub fn can_follow(&self, other: &Self) -> bool {
        !self.is_complete() || (self.counts(other) && self.events <= other.events.saturating_add(1))
    }

    /// None if it is damaged, or is not one that a node writes in that partition.
    pub fn read(disk: &mut (impl Read + Seek), half: &Partition) -> io::Result<Option<Self>> {
        Ok(Self::parse(&read_at(disk, half.start + offset(half), SIZE as u64)?, half))
    }

    fn parse(bytes: &[u8], half: &Partition) -> Option<Self> {
        let [word, long] = [4, 8].map(|size| move |at: usize| number(&bytes[at..at + size]));
        let used = bytes.get(..ROLES + 2 * as_usize(word(220)))?;
        let features = u32::try_from(word(8)).ok()?;
        let array = Uuid::from_slice(&bytes[16..32]).ok()?;
        let is_ours = (word(0), word(4), word(CHECKSUM)) == (MAGIC.into(), 1, checksum(used).into())
            && features & !(FEATURE_RECOVERY_OFFSET | FEATURE_RECOVERY_BITMAP) == FEATURE_BITMAP_OFFSET
            && (word(72), word(92), word(96)) == (1, 2, BITMAP_SECTORS.wrapping_neg().into())
            && (long(80), long(128), long(144)) == (volume_size(half) / 512, 0, offset(half) / 512)
            && Some(array) == half.mirror();
        is_ours.then_some(Self {
            array,
            device: Uuid::from_slice(&bytes[168..184]).ok()?,
            name: bytes[32..64].try_into().ok()?,
            created: long(64),
            number: u32::try_from(word(160)).ok()?,
            roles: used[ROLES..].as_chunks().0.iter().map(|role| u16::from_le_bytes(*role)).collect(),
            events: long(200),
            is_recovering: features & FEATURE_RECOVERY_OFFSET != 0,
            needs_resync: long(208) != u64::MAX,
        })
    }

    fn encode(&self, half: &Partition) -> io::Result<Vec<u8>> {
        let count = u32::try_from(self.roles.len()).ok().filter(|_| self.roles.len() <= MOST_ROLES);
        let count = count.ok_or_else(|| io::Error::other("the mirror has had too many disks"))?;
        let (mut bytes, sectors) = (vec![0; ROLES], volume_size(half) / 512);
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        put(0, &MAGIC.to_le_bytes());
        put(4, &1u32.to_le_bytes()); // major_version
        put(8, &FEATURE_BITMAP_OFFSET.to_le_bytes());
        put(16, self.array.as_bytes());
        put(32, &self.name);
        put(64, &self.created.to_le_bytes());
        put(72, &1u32.to_le_bytes()); // level
        put(80, &sectors.to_le_bytes()); // size
        put(92, &2u32.to_le_bytes()); // raid_disks
        put(96, &BITMAP_SECTORS.wrapping_neg().to_le_bytes());
        put(136, &sectors.to_le_bytes()); // data_size
        put(144, &(offset(half) / 512).to_le_bytes());
        put(160, &self.number.to_le_bytes());
        put(168, self.device.as_bytes());
        put(192, &self.created.to_le_bytes()); // utime
        put(200, &self.events.to_le_bytes());
        put(208, &if self.needs_resync { 0 } else { u64::MAX }.to_le_bytes());
        put(220, &count.to_le_bytes()); // max_dev
        bytes.extend(self.roles.iter().flat_map(|role| role.to_le_bytes()));
        let sum = checksum(&bytes).to_le_bytes();
        bytes[CHECKSUM..CHECKSUM + 4].copy_from_slice(&sum);
        bytes.resize(SIZE, 0);
        Ok(bytes)
    }

    fn bitmap(&self, half: &Partition) -> io::Result<Vec<u8>> {
        const DAEMON_SLEEP_SECONDS: u32 = 5;
        let size = volume_size(half);
        let chunk = size.div_ceil(MOST_CHUNKS).next_power_of_two().max(LEAST_CHUNK);
        let mut bytes = [
            &BITMAP_MAGIC.to_le_bytes()[..],
            &4u32.to_le_bytes(), // version
            self.array.as_bytes(),
            &self.events.to_le_bytes(),
            &0u64.to_le_bytes(), // events_cleared
            &(size / 512).to_le_bytes(),
            &0u32.to_le_bytes(), // state
            &u32::try_from(chunk).map_err(|_| io::Error::other("the volume is too large"))?.to_le_bytes(),
            &DAEMON_SLEEP_SECONDS.to_le_bytes(),
            &0u32.to_le_bytes(), // write_behind
            &BITMAP_SECTORS.to_le_bytes(),
        ]
        .concat();
        bytes.resize(BITMAP_HEADER, 0);
        let is_dirty = self.needs_resync || !self.is_complete();
        bytes.resize(BITMAP_SECTORS as usize * 512, if is_dirty { 0xff } else { 0 });
        Ok(bytes)
    }

    /// Writes a superblock that [`Self::first`], [`Self::pair`] or [`Self::spare`] made, and its bitmap. The superblock
    /// goes first, so that a half that is being given up never has its old one with a new bitmap.
    pub fn write<D: Write + Seek>(
        &self,
        disk: &mut D,
        half: &Partition,
        mut sync: impl FnMut(&mut D) -> io::Result<()>,
    ) -> io::Result<()> {
        let (place, bitmap) = (half.start + offset(half), self.bitmap(half)?);
        write_at(disk, place, &self.encode(half)?)?;
        sync(disk)?;
        write_at(disk, place - bitmap.len() as u64, &bitmap)?;
        sync(disk)
    }
}

#[cfg(test)]
mod tests;
