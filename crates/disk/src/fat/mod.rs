//! Writes and reads an EFI system partition without mounting it.
//!
//! Each function takes a whole disk and the bytes of it that the partition covers. What is written is always
//! a true FAT32, and the same files give the same bytes. Nothing here syncs or is atomic; [`editor`] is both.

pub mod editor;
mod window;

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use ashlar_formats::units::MIB;
use fatfs::{Date, DateTime, FatType, FileSystem, FormatVolumeOptions, FsOptions, Time, TimeProvider};

use self::window::{ReadOnly, Window};

/// With fewer than 65525 clusters a volume is FAT16. The rest is for the tables.
const LEAST_CLUSTERS: u64 = 67_000;
/// Enough to read the largest ESP that we make, cluster by cluster.
const MOST_READS: u64 = 4 << 20;
const MOST_FILES: usize = 4096;
const MOST_DEPTH: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub sector_size: u32,
    pub volume_id: u32,
    /// The date of every file, in seconds since 1970.
    pub epoch: u64,
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the FAT file system is damaged, or is not FAT32")
}

/// The smallest partition, with sectors of 512 bytes, that holds `bytes` of files and has some room to spare.
pub fn least_size(bytes: u64) -> u64 {
    (bytes + bytes / 32 + 4 * MIB).max(LEAST_CLUSTERS * 512).next_multiple_of(MIB)
}

/// Makes a new file system that holds `files`, each with its path. A path that ends in a slash is only a folder.
pub fn write<D: Read + Write + Seek>(
    disk: D,
    place: Range<u64>,
    options: Options,
    files: &[(impl AsRef<str>, impl AsRef<[u8]>)],
) -> io::Result<()> {
    let size = place.end.saturating_sub(place.start);
    let cluster_size = [4096, 2048, 1024, 512]
        .into_iter()
        .find(|&cluster| cluster >= options.sector_size && size / u64::from(cluster) >= LEAST_CLUSTERS)
        .ok_or_else(|| io::Error::other("the partition is too small for FAT32"))?;
    let format = FormatVolumeOptions::new()
        .fat_type(FatType::Fat32)
        .bytes_per_sector(u16::try_from(options.sector_size).map_err(io::Error::other)?)
        .bytes_per_cluster(cluster_size)
        .volume_id(options.volume_id)
        .volume_label(*b"ASHLAR     ");
    let mut window = Window::new(disk, place, u64::MAX);
    fatfs::format_volume(&mut window, format)?;

    change(&mut window, options.epoch, |volume| {
        // Counting the free clusters makes `fatfs` keep the count.
        volume.stats()?;
        for (path, _) in files {
            for (slash, _) in path.as_ref().match_indices('/') {
                volume.root_dir().create_dir(&path.as_ref()[..slash])?;
            }
        }
        Ok(())
    })?;
    mend_folders(&mut window)?;
    change(&mut window, options.epoch, |volume| {
        let mut files = files.iter().filter(|(path, _)| !path.as_ref().ends_with('/'));
        files.try_for_each(|(path, bytes)| write_file(volume, path.as_ref(), bytes.as_ref()))
    })?;
    window.finish()
}

/// Adds or replaces one file, in a folder that is there already.
pub fn put<D: Read + Write + Seek>(
    disk: D,
    place: Range<u64>,
    epoch: u64,
    path: &str,
    bytes: &[u8],
) -> io::Result<()> {
    let mut window = Window::new(disk, place, MOST_READS);
    change(&mut window, epoch, |volume| write_file(volume, path, bytes))?;
    window.finish()
}

/// A file's contents, or None if there is no such file. One of more than `limit` bytes is an error.
pub fn read(
    disk: impl Read + Seek,
    place: Range<u64>,
    path: &str,
    limit: u64,
) -> io::Result<Option<Vec<u8>>> {
    let volume = open(Window::new(ReadOnly(disk), place, MOST_READS))?;
    let mut file = match volume.root_dir().open_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let mut bytes = Vec::new();
    (&mut file).take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it is larger than {limit} bytes")));
    }
    Ok(Some(bytes))
}

/// The path and size of every file, in order of path.
pub fn list(disk: impl Read + Seek, place: Range<u64>) -> io::Result<Vec<(String, u64)>> {
    let volume = open(Window::new(ReadOnly(disk), place, MOST_READS))?;
    let (mut files, mut seen) = (Vec::new(), 0);
    let mut folders = vec![(String::new(), volume.root_dir())];
    while let Some((prefix, folder)) = folders.pop() {
        for entry in folder.iter() {
            let entry = entry?;
            let name = entry.file_name();
            seen += 1;
            if seen > MOST_FILES || prefix.matches('/').count() > MOST_DEPTH {
                return Err(io::Error::other(format!(
                    "it has over {MOST_FILES} files or {MOST_DEPTH} levels"
                )));
            } else if entry.is_file() {
                files.push((prefix.clone() + &name, entry.len()));
            } else if name != "." && name != ".." {
                folders.push((format!("{prefix}{name}/"), entry.to_dir()));
            }
        }
    }
    files.sort();
    Ok(files)
}

/// How many bytes from the partition's start are in use. What follows them need not be copied.
pub fn used(disk: impl Read + Seek, place: Range<u64>) -> io::Result<u64> {
    let mut window = Window::new(ReadOnly(disk), place, MOST_READS);
    let geometry = Geometry::read(&mut window)?;
    Ok(geometry.cluster(geometry.last_used_cluster(&mut window)? + 1))
}

fn open<D: Read + Write + Seek>(mut window: D) -> io::Result<FileSystem<D>> {
    Geometry::read(&mut window)?;
    window.rewind()?;
    FileSystem::new(window, FsOptions::new().time_provider(&Clock))
}

fn change<D: Read + Write + Seek>(
    window: D,
    epoch: u64,
    work: impl FnOnce(&FileSystem<D>) -> io::Result<()>,
) -> io::Result<()> {
    EPOCH.set(epoch);
    let volume = open(window)?;
    work(&volume)?;
    volume.unmount()
}

fn write_file<D: Read + Write + Seek>(volume: &FileSystem<D>, path: &str, bytes: &[u8]) -> io::Result<()> {
    let write = || {
        let mut file = volume.root_dir().create_file(path)?;
        file.truncate()?;
        file.write_all(bytes)?;
        file.flush()
    };
    write().map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))
}

/// Offsets and sizes in bytes, from the boot sector.
struct Geometry {
    table: Range<u64>,
    data: u64,
    cluster_size: u64,
}

impl Geometry {
    /// Also refuses the numbers on which `fatfs` would overflow.
    fn read(window: &mut (impl Read + Seek)) -> io::Result<Self> {
        let size = window.seek(SeekFrom::End(0))?;
        let mut sector = [0; 48];
        window.rewind()?;
        window.read_exact(&mut sector)?;
        Self::parse(&sector, size)
    }

    fn parse(sector: &[u8], size: u64) -> io::Result<Self> {
        let number =
            |at: Range<usize>| sector[at].iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let (sector_size, tables, root_cluster) = (number(11..13), number(16..17), number(44..48));
        let (start, table_size) = (number(14..16) * sector_size, number(36..40) * sector_size);
        let cluster_size = number(13..14) * sector_size;
        let geometry =
            Self { table: start..start + table_size, data: start + tables * table_size, cluster_size };
        let sound = number(22..24) == 0 && cluster_size > 0 && tables > 0 && root_cluster >= 2;
        if sound && geometry.cluster(root_cluster) < size { Ok(geometry) } else { Err(damaged()) }
    }

    fn cluster(&self, number: u64) -> u64 {
        self.data + (number - 2) * self.cluster_size
    }

    fn last_used_cluster(&self, window: &mut (impl Read + Seek)) -> io::Result<u64> {
        let size = window.seek(SeekFrom::End(0))?;
        // The table's last sector has entries for clusters that do not exist, and they are marked as used.
        let clusters = (size - self.data) / self.cluster_size + 2;
        let mut table = Vec::new();
        window.seek(SeekFrom::Start(self.table.start))?;
        window.take((self.table.end - self.table.start).min(clusters * 4)).read_to_end(&mut table)?;
        Ok(table.chunks(4).rposition(|entry| entry != [0; 4]).unwrap_or(0).max(2) as u64)
    }
}

/// `fatfs` puts long names before "." and "..", and points ".." at the root's cluster where it should be 0.
/// This runs while folders are all that the volume holds.
fn mend_folders(window: &mut (impl Read + Write + Seek)) -> io::Result<()> {
    const DELETED: u8 = 0xe5;
    let geometry = Geometry::read(window)?;
    for cluster in 3..=geometry.last_used_cluster(window)? {
        let mut entries = [[0; 32]; 4];
        window.seek(SeekFrom::Start(geometry.cluster(cluster)))?;
        window.read_exact(entries.as_flattened_mut())?;
        let [_, this, _, mut parent] = entries;
        if this.starts_with(b".  ") && parent.starts_with(b".. ") {
            if (&parent[20..22], &parent[26..28]) == (&[0, 0], &[2, 0]) {
                parent[26] = 0;
            }
            let mut unused = [0; 32];
            unused[0] = DELETED;
            window.seek(SeekFrom::Start(geometry.cluster(cluster)))?;
            window.write_all([this, parent, unused, unused].as_flattened())?;
        }
    }
    Ok(())
}

thread_local! {
    /// `fatfs` takes only a clock that lives for ever.
    static EPOCH: Cell<u64> = const { Cell::new(0) };
}

#[derive(Debug)]
struct Clock;

impl TimeProvider for Clock {
    fn get_current_date(&self) -> Date {
        self.get_current_date_time().date
    }

    fn get_current_date_time(&self) -> DateTime {
        // FAT counts from 1980, and every fourth year is a leap year until 2100.
        let seconds = EPOCH.get().clamp(315_532_800, 4_102_444_799) - 315_532_800;
        let part = |unit: u64, count: u64| u16::try_from(seconds / unit % count).unwrap_or(0);
        let mut date = Date { year: 1980, month: 1, day: part(86_400, 1 << 16) + 1 };
        loop {
            let february = if date.year.is_multiple_of(4) { 29 } else { 28 };
            let days = [31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][usize::from(date.month - 1)];
            if date.day <= days {
                let time = Time { hour: part(3600, 24), min: part(60, 60), sec: part(1, 60), millis: 0 };
                return DateTime { date, time };
            }
            date =
                Date { year: date.year + date.month / 12, month: date.month % 12 + 1, day: date.day - days };
        }
    }
}
