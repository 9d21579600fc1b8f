//! Changes partition tables. Every call blocks, and the power may be cut at any point of any of them.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use anyhow::{Context, Result, ensure};
use ashlar_disk::{INITIALISING, Partition, Table};
use ashlar_formats::disk::DiskInfo;
use uuid::Uuid;

use super::block;

fn open(disk: &DiskInfo) -> Result<File> {
    ensure!(!disk.read_only, "the disk {disk} is write-protected");
    let device = File::options().read(true).write(true).open(disk.device());
    device.with_context(|| format!("cannot open the disk {disk}"))
}

fn sync(device: &mut File) -> io::Result<()> {
    device.sync_data()
}

/// Brings the system disk's table to its final form. That makes slot B and state at first boot, and later mends
/// a damaged copy of the table or follows a disk that has grown.
fn finish<D: Read + Write + Seek>(
    device: &mut D,
    disk: &DiskInfo,
    slot_size: u64,
    sync: fn(&mut D) -> io::Result<()>,
) -> Result<Table> {
    let mut table = Table::read(device, disk.sector_size)?;
    if table.state().is_none() {
        log::info!("first boot: laying out {disk}");
        table = table.finished(disk.size, slot_size, Uuid::new_v4)?;
    }
    table.grow(ashlar_disk::STATE_NUMBER, disk.size);
    // An installer that was cut off at its very end leaves its marker, which would pass the disk off as blank.
    ashlar_disk::clear_marker(device, sync)?;
    table.write(device, disk.size, sync)?;
    Ok(table)
}

/// The state partition, made if need be.
pub fn system(disk: &DiskInfo, slot_size: u64) -> Result<Partition> {
    let mut device = open(disk)?;
    let table =
        finish(&mut device, disk, slot_size, sync).with_context(|| format!("cannot lay out {disk}"))?;
    ensure!(table.half().is_none(), "{disk} is a half of a mirror, which is not running");
    block::announce(&device, &disk.name, &table)?;
    table.state().cloned().context("the state partition is gone")
}

/// The partition of a data disk. With `claim`, the disk is blank and gets a new volume of that name.
pub fn data(disk: &DiskInfo, claim: Option<&str>) -> Result<Partition> {
    let mut device = open(disk)?;
    let mut table = match claim {
        Some(name) => {
            let contents = ashlar_disk::probe(&mut device, disk.sector_size)?;
            ensure!(contents.is_blank(), "{disk} is no longer blank: it holds {contents}");
            ashlar_disk::mark_unfinished(&mut device, disk.size, sync)?;
            Table::data(disk.sector_size, disk.size, name, [Uuid::new_v4(), Uuid::new_v4()])
        }
        None => Table::read(&mut device, disk.sector_size)?,
    };
    ensure!(table.half().is_none(), "{disk} is a half of a mirror, which is not running");
    table.grow(1, disk.size);
    table.write(&mut device, disk.size, sync).with_context(|| format!("cannot lay out {disk}"))?;
    ashlar_disk::clear_marker(&mut device, sync)?;
    block::announce(&device, &disk.name, &table)?;
    table.data_volume().cloned().context("the data partition is gone")
}

fn flag<D: Read + Write + Seek>(
    device: &mut D,
    disk: &DiskInfo,
    volume: &Partition,
    initialising: bool,
    sync: fn(&mut D) -> io::Result<()>,
) -> Result<()> {
    let mut table = Table::read(device, disk.sector_size)?;
    let entry = table.partition_mut(volume.number).filter(|entry| entry.guid == volume.guid);
    let entry = entry.context("it no longer holds the volume")?;
    entry.flags = if initialising { entry.flags | INITIALISING } else { entry.flags & !INITIALISING };
    Ok(table.write(device, disk.size, sync)?)
}

/// Gives or takes back leave to format `volume`.
pub fn set_initialising(disk: &DiskInfo, volume: &Partition, initialising: bool) -> Result<()> {
    flag(&mut open(disk)?, disk, volume, initialising, sync)
        .with_context(|| format!("cannot write the table of {disk}"))
}

#[cfg(test)]
mod tests;
