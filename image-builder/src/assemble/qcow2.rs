//! qcow2, version 3, with no compression, snapshot or backing file.
//!
//! ```text
//! | header | data | second-level tables | first-level table | reference counts | their table |
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

pub const MAGIC: &[u8; 4] = b"QFI\xfb";
const CLUSTER_BITS: u32 = 16;
const CLUSTER: u64 = 1 << CLUSTER_BITS;
const ENTRIES: u64 = CLUSTER / 8;
/// Set in an entry whose cluster has no other user.
const COPIED: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;
const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;

/// Converts the disk `raw`, which is zero outside `used`.
pub fn write(raw: &File, used: &[Range<u64>], out: &File) -> Result<()> {
    let size = raw.metadata()?.len();
    let mut end = CLUSTER;
    let mut append = |bytes: &[u8]| {
        let start = end;
        end += (bytes.len() as u64).next_multiple_of(CLUSTER);
        out.write_all_at(bytes, start).map(|()| start)
    };
    let put = |table: &mut Vec<u8>, index: u64, offset: u64| {
        table.resize(usize::try_from(index * 8)?, 0);
        table.extend((offset | COPIED).to_be_bytes());
        anyhow::Ok(())
    };

    let mut tables: BTreeMap<u64, Vec<u8>> = BTreeMap::new();
    let mut bytes = vec![0; 1 << CLUSTER_BITS];
    for cluster in used.iter().flat_map(|range| range.start / CLUSTER..range.end.div_ceil(CLUSTER)) {
        raw.read_exact_at(&mut bytes, cluster * CLUSTER)?;
        if bytes.iter().any(|&byte| byte != 0) {
            put(tables.entry(cluster / ENTRIES).or_default(), cluster % ENTRIES, append(&bytes)?)?;
        }
    }
    let mut top = Vec::new();
    for (index, table) in tables {
        put(&mut top, index, append(&table)?)?;
    }
    let top_entries = u32::try_from(size.div_ceil(ENTRIES * CLUSTER))?;
    top.resize(top_entries as usize * 8, 0);
    let top_start = append(&top)?;

    // Every cluster is used once, also those of the counts and the one of their table.
    let count_clusters = (end / CLUSTER + 1).div_ceil(CLUSTER / 2 - 1);
    let table_start = end + count_clusters * CLUSTER;
    out.write_all_at(&1u16.to_be_bytes().repeat(usize::try_from(table_start / CLUSTER + 1)?), end)?;
    let table: Vec<u8> =
        (0..count_clusters).flat_map(|index| (end + index * CLUSTER).to_be_bytes()).collect();
    out.write_all_at(&table, table_start)?;
    out.set_len(table_start + CLUSTER)?;

    let header = [
        &MAGIC[..],
        // The version, and no backing file.
        [3, 0, 0, 0, CLUSTER_BITS].map(u32::to_be_bytes).as_flattened(),
        &size.to_be_bytes(),
        [0, top_entries].map(u32::to_be_bytes).as_flattened(),
        [top_start, table_start].map(u64::to_be_bytes).as_flattened(),
        &1u32.to_be_bytes(),
        // No snapshots and no features.
        &[0; 36],
        // Counts of 2^4 bits, and the header's size.
        [4, 104].map(u32::to_be_bytes).as_flattened(),
    ]
    .concat();
    Ok(out.write_all_at(&header, 0)?)
}

/// The disk inside a qcow2 file.
pub struct Reader {
    file: File,
    size: u64,
    cluster_size: u64,
    top: Range<u64>,
    position: u64,
}

fn number_at<const SIZE: usize>(file: &File, offset: u64) -> io::Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes[8 - SIZE..], offset)?;
    Ok(u64::from_be_bytes(bytes))
}

const CURE: &str = "make a raw copy with `qemu-img convert -O raw`";

impl Reader {
    pub fn new(file: File) -> Result<Self> {
        let (version, bits) = (number_at::<4>(&file, 4)?, number_at::<4>(&file, 20)?);
        // The lowest feature bit says only that the reference counts are stale.
        let features = if version == 3 { number_at::<8>(&file, 72)? >> 1 } else { 0 };
        let is_plain = number_at::<8>(&file, 8)? | number_at::<4>(&file, 32)? | features == 0;
        ensure!((2..=3).contains(&version) && (9..=21).contains(&bits), "its qcow2 header is damaged");
        ensure!(
            is_plain,
            "it has a backing file, encryption or another qcow2 feature that is not read here; {CURE}"
        );
        let top_start = number_at::<8>(&file, 40)? & OFFSET_MASK;
        let top = top_start..top_start + number_at::<4>(&file, 36)? * 8;
        Ok(Self { size: number_at::<8>(&file, 24)?, cluster_size: 1 << bits, top, position: 0, file })
    }

    /// Where a cluster is in the file, unless it is all zeros.
    fn find(&self, cluster: u64) -> io::Result<Option<u64>> {
        let entries = self.cluster_size / 8;
        let top_entry = self.top.start + cluster / entries * 8;
        let table =
            if top_entry < self.top.end { number_at::<8>(&self.file, top_entry)? & OFFSET_MASK } else { 0 };
        let entry = if table == 0 { 0 } else { number_at::<8>(&self.file, table + cluster % entries * 8)? };
        if entry & COMPRESSED != 0 {
            return Err(io::Error::other(format!("it is a compressed qcow2 file; {CURE}")));
        }
        Ok(Some(entry & OFFSET_MASK).filter(|&offset| offset != 0 && entry & 1 == 0))
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let within = self.position % self.cluster_size;
        let most = (self.cluster_size - within).min(self.size.saturating_sub(self.position));
        let length = buffer.len().min(usize::try_from(most).map_err(io::Error::other)?);
        match self.find(self.position / self.cluster_size)? {
            Some(offset) => self.file.read_exact_at(&mut buffer[..length], offset + within)?,
            None => buffer[..length].fill(0),
        }
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let (base, step) = match to {
            SeekFrom::Start(position) => (position, 0),
            SeekFrom::Current(step) => (self.position, step),
            SeekFrom::End(step) => (self.size, step),
        };
        self.position = base.checked_add_signed(step).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
