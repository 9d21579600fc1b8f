//! Reads and writes what is on a disk: GPT, Ashlar's layout, FAT, LUKS headers, RAID superblocks, and files that survive
//! a power cut.
//!
//! It may use `ashlar-formats`.

mod boot_sector;
pub mod fat;
pub mod files;
mod layout;
pub mod luks;
pub mod md;
mod probe;
pub mod recovery;
pub mod restore;
mod sysfs;
mod table;

pub use boot_sector::boot_code;
pub use layout::{
    ALIGNMENT, DATA_TYPE, ESP_NUMBER, ESP_SIZE, ESP_START, ESP_TYPE, INITIALISING, LEAST_STATE_SIZE,
    LayoutError, ROOT_TYPE, SLOT_A_NUMBER, SLOT_A_START, SLOT_B_NUMBER, STATE_NUMBER, STATE_TYPE,
    least_disk_size, mirror_id, slot_size,
};
pub use probe::{clear_marker, mark_unfinished, probe};
pub use sysfs::{describe, list, modules_of, partition_device};
pub use table::{Encoded, Error, Partition, Table};

use std::io::{self, Read, Seek, SeekFrom, Write};

fn read_at(device: &mut (impl Read + Seek), offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; usize::try_from(length).map_err(io::Error::other)?];
    device.seek(SeekFrom::Start(offset))?;
    device.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn write_at(device: &mut (impl Write + Seek), offset: u64, bytes: &[u8]) -> io::Result<()> {
    device.seek(SeekFrom::Start(offset))?;
    device.write_all(bytes)
}
